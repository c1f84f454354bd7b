"""What skipping or narrowing each unit would do, from one backward pass of the dense model.

Skipping takes the unit's update u from the stream. Let g be the stream's gradient under `Objective.draw`. The loss then
grows by the mean of (g . u)^2 / 2, to second order, so one pass measures every unit at every token.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._tools import Error
from ..torch._kernels import get_type
from .data import Batch
from .plan import Plan, get_selected
from .pruning import Moments
from .teacher import NO_DROPOUT, QUICK_PRECISION, Teacher, Unit, spell_pass


class Reading(NamedTuple):
    """Of one unit, at each real token."""

    inputs: Tensor
    updates: Tensor
    gradients: Tensor


class Probe:
    def __init__(self, teacher: Teacher, units: Iterable[Unit], pruned: Collection[Unit], seed: int) -> None:
        self._objective, self._generator = teacher.objective, torch.Generator().manual_seed(seed)
        self._plan = Plan(dict.fromkeys(units, 1.0))
        passes = [*self._plan.route(teacher), "mod-probe", spell_pass("mod-expose", what="rows")]
        routers = self._plan.router_parameters
        self._library = teacher.compile_gradients(passes, ["mod.nudge.*", *routers], QUICK_PRECISION)
        ports = self._library.kernels.inference.inputs
        # A router of zeros keeps its gate's stand-in gradient out of the stream.
        self._routers = {port.name: torch.zeros(port.shape) for port in ports if port.name in routers}
        self._defaults = self._library.kernels.get_defaults(port.name for port in ports)
        self._nudges = [port for port in ports if port.name.startswith("mod.nudge.")]
        self._parts: dict[Unit, list[Reading]] = defaultdict(list)
        self._pruned = pruned
        self.width = self._nudges[0].shape[2]
        self.bytes_per_token = 6 * self.width * len(self._plan.capacities)
        self.moments: dict[Unit, Moments] = {}
        self.lengths: list[int] = []
        """The real tokens of each sequence so far."""
        self.rows = 0
        """How many the objective has had."""

    def add(self, batch: Batch, length: int) -> None:
        """The blocks see `length` tokens of each sample, padding included."""
        count = len(next(iter(batch.values())))
        nudges = {
            port.name: torch.zeros(count, length, port.shape[2], dtype=get_type(port), requires_grad=True)
            for port in self._nudges
        }
        outputs = self._library(self._defaults | batch | nudges | self._routers | NO_DROPOUT)
        rows = self._objective.get_rows(outputs, batch)
        rows.backward(self._objective.draw(rows, self._generator))
        self.rows += len(rows)
        found = outputs | {name: each.grad for name, each in nudges.items()}
        for unit in self._plan.capacities:
            label = self._plan.get_label(unit)
            real = get_selected(outputs[f"mod.rows.{label}"], length)
            kinds = ["input", "update", "nudge"] + ["hidden", "nudge.hidden"] * (unit in self._pruned)
            values = [found[f"mod.{kind}.{label}"].detach()[real].float() for kind in kinds]
            if not all(each.sum().isfinite() for each in values):
                raise Error(f"the dense model gives a NaN or an infinity on this data, from unit {unit} on")
            self._parts[unit].append(Reading(*(each.bfloat16() for each in values[:3])))
            if unit in self._pruned:
                if unit not in self.moments:
                    self.moments[unit] = Moments(values[3].shape[1], values[4].shape[1])
                self.moments[unit].add(*values[3:])
        self.lengths += real.sum(1).tolist()

    def close(self) -> None:
        """Frees the model's weights."""
        del self._library

    def get_reads(self) -> dict[Unit, float]:
        """The share of the tokens whose result matters at all. Only the last block is spared the others."""
        last = max(self._parts).block
        return {
            unit: float(torch.cat([each.gradients.any(1) for each in parts]).float().mean())
            if unit.block == last
            else 1
            for unit, parts in self._parts.items()
        }

    def pop(self, unit: Unit) -> Reading:
        return Reading(*(torch.cat(parts).float() for parts in zip(*self._parts.pop(unit), strict=True)))
