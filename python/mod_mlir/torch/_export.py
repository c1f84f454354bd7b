"""Exporting a PyTorch model so that each parameter stays one weight, under its own name."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._tools import Error

Example: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Any]

_OPSET = 20
_PREFIX = "model."


class _Flat(nn.Module):  # type: ignore[misc]
    """Takes only tensors, and returns only tensors, by name."""

    def __init__(self, model: nn.Module, inputs: list[str], constants: dict[str, Any], positional: bool) -> None:
        super().__init__()
        self.model, self.inputs, self.constants, self.positional = model, inputs, constants, positional

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        if self.positional:
            result = self.model(*tensors)
        else:
            result = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.constants)
        if isinstance(result, list | tuple):
            result = {f"output_{i}": value for i, value in enumerate(result)}
        named = result if isinstance(result, Mapping) else {"output": result}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _name_arguments(model: nn.Module, example: Example) -> dict[str, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    tensors = [example] if isinstance(example, Tensor) else list(example)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise Error("expected the example to be tensors; give any other argument by name, in a dict")
    formal = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in formal if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"input_{i}": tensor for i, tensor in enumerate(tensors)}


@contextmanager
def _exporting(model: nn.Module, training: bool) -> Iterator[None]:
    """Sets the model's mode for a while, and hushes the exporter's advice, which is about inference."""
    modes, logger = {module: module.training for module in model.modules()}, logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        model.train(training)
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logger.setLevel(level)
        for module, mode in modes.items():
            module.training = mode


def _name_dimensions(graph: Any, tensors: Sequence[Tensor]) -> None:
    """First axes that are equal in the example become one symbol, and so do later axes."""
    symbols: dict[str, dict[int, str]] = {"batch": {}, "sequence": {}}
    for value, tensor in zip(graph.inputs, tensors, strict=True):
        dims = list(value.shape)
        for axis, size in enumerate(tensor.shape):
            known = symbols[stem := "sequence" if axis else "batch"]
            if not isinstance(dims[axis], int):
                dims[axis] = known.setdefault(size, f"{stem}_{len(known)}" if known else stem)
        value.shape = type(value.shape)(dims)


def _restore_parameters(graph: Any, model: nn.Module) -> set[str]:
    """Gives each weight its first name in `model`, and each trained one values that no other has.

    The compiler would tie matrices that are equal, as those of a new model may be. Its library takes trained
    parameters as inputs, so these values are never used.
    """
    from onnxscript import ir  # It takes seconds, and nothing else here needs it.

    first = {parameter: name for name, parameter in model.named_parameters()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    random, used = torch.Generator().manual_seed(0), set()
    for value in list(graph.initializers.values()):
        parameter = parameters.get(value.name.removeprefix(_PREFIX))
        if parameter is None or not value.uses():
            continue
        graph.initializers.pop(value.name)
        value.name = first[parameter]
        if value.name in graph.initializers:
            ir.convenience.replace_all_uses_with(value, graph.initializers[value.name])
            continue
        if parameter.requires_grad and parameter.ndim == 2 and parameter.numel() > 1:
            value.const_value = ir.tensor(
                torch.rand(parameter.shape, generator=random).to(parameter.dtype), name=value.name
            )
        graph.register_initializer(value)
        used.add(value.name)
    return used


def export(
    model: nn.Module, example: Example, path: Path, dropout: bool, axes: Mapping[str, Sequence[int]] | None = None
) -> set[str]:
    """Writes `model` as ONNX, and returns the names of the parameters that it uses.

    An input's first two axes may vary, unless `axes` has others for it.
    """
    arguments = _name_arguments(model, example)
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    constants = {name: value for name, value in arguments.items() if name not in inputs}
    if not inputs:
        raise Error("expected a tensor in the example")
    # The exporter takes a size of 1 for a constant, and one tensor given twice for one input.
    copies = 2 if all(tensor.shape[:1] == (1,) for tensor in inputs.values()) else 1
    tensors = tuple(torch.cat([each] * copies) if each.ndim else each.clone() for each in inputs.values())
    varying = ((axes or {}).get(name, range(min(tensor.ndim, 2))) for name, tensor in inputs.items())
    shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in varying)
    flat = _Flat(model, list(inputs), constants, positional=not isinstance(example, Mapping))
    with _exporting(model, training=False), torch.no_grad():
        outputs = list(flat(*tensors))
    if not outputs:
        raise Error("expected the model to return a tensor, or a tuple or dict of them")
    with _exporting(model, training=dropout):
        program = torch.onnx.export(
            flat,
            tensors,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(shapes,),
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,  # It would merge equal parameters.
            verbose=False,
        )
    graph = program.model.graph
    _name_dimensions(graph, tensors)
    used = _restore_parameters(graph, model)
    program.save(path, external_data=True)
    return used
