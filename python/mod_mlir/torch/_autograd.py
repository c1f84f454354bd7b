"""The compiled backward pass, as a chain of autograd nodes.

    outputs <- _Outputs <- _Stage 0 <- _Stage 1 <- ...
                              ^           ^
                          parameters  parameters

An empty tensor links each node to the next, to keep them in order. A stage saves what it reads of the forward pass, and
takes as inputs the parameters whose gradients it finishes. So autograd itself frees each saved tensor after its last
reader, notices one that was overwritten, and hands gradients to `.grad` and to DDP while later stages are still to run.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._session import Entry
from ._kernels import Kernels

_SAVED, _GRAD = "mod.saved.", ".grad"


class _Plan(NamedTuple):
    """The names of a stage's tensors, by their fate."""

    entry: Entry
    from_forward: list[str]
    parameters: list[str]
    last_read: list[str]
    """Of the output gradients, and of what earlier stages left."""


class _Stage(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, plan: _Plan, saved: list[Tensor], flow: Any, link: Tensor, *_: Any) -> Any:
        ctx.kernels, ctx.plan, ctx.flow = kernels, plan, flow
        ctx.save_for_backward(*saved)
        return torch.empty_like(link)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, link: Tensor) -> Any:
        plan, flow = ctx.plan, ctx.flow
        flow |= ctx.kernels.run(plan.entry, dict(zip(plan.from_forward, ctx.saved_tensors, strict=True)) | flow)
        for name in plan.last_read:
            del flow[name]
        return None, None, None, None, link, *(flow.pop(name + _GRAD) for name in plan.parameters)


class _Outputs(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, outputs: dict[str, Tensor], flow: dict[str, Tensor], link: Tensor) -> Any:
        ctx.names, ctx.flow, ctx.device = list(outputs), flow, link.device
        # Aliases, or else a stage that saved an output would keep its own graph alive.
        return tuple(output.detach() for output in outputs.values())

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.flow |= {name + _GRAD: each.contiguous() for name, each in zip(ctx.names, gradients, strict=True)}
        return None, None, torch.empty(0, device=ctx.device)


class Differentiable:
    """A training library as a function that autograd can differentiate."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        known = {port.name for port in kernels.forward.inputs + kernels.forward.outputs}
        self._plans: list[_Plan] = []
        read_later: set[str] = set()
        for entry in reversed(kernels.stages):
            inputs, outputs = [port.name for port in entry.inputs], [port.name for port in entry.outputs]
            plan = _Plan(
                entry,
                from_forward=[name for name in inputs if name in known],
                parameters=[name.removesuffix(_GRAD) for name in outputs if not name.startswith(_SAVED)],
                last_read=[name for name in inputs if name not in known and name not in read_later],
            )
            self._plans.append(plan)
            read_later.update(inputs)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values())):
            return self.kernels.run(self.kernels.inference, inputs)
        tensors = self.kernels.run(self.kernels.forward, inputs)
        outputs = {port.name: tensors[port.name] for port in self.kernels.inference.outputs}
        tensors |= inputs
        flow: dict[str, Tensor] = {}
        link = torch.empty(0, device=self.kernels.device)
        for plan in self._plans:
            saved = [tensors[name] for name in plan.from_forward]
            link = _Stage.apply(self.kernels, plan, saved, flow, link, *(inputs[name] for name in plan.parameters))
        floats = {name: tensor for name, tensor in outputs.items() if tensor.is_floating_point()}
        return outputs | dict(zip(floats, _Outputs.apply(floats, flow, link), strict=True))
