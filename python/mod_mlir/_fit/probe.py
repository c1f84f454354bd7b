"""What skipping each unit would do to each token, from one backward pass of the dense model.

Skipping takes the unit's update u from the stream. Let g be the stream's gradient under `Objective.draw`. The loss then
grows by the mean of (g . u)^2 / 2, to second order, so one pass measures every unit at every token.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch._kernels import get_type
from .data import Batch
from .plan import Plan, get_selected
from .teacher import NO_DROPOUT, Teacher, Unit, spell_pass


class Reading(NamedTuple):
    """Of one unit, at each real token."""

    inputs: Tensor
    """Over their root mean square, as a router sees them."""
    effects: Tensor
    """g . u"""


class Probe:
    def __init__(self, teacher: Teacher, units: Iterable[Unit], seed: int) -> None:
        self._objective, self._generator = teacher.objective, torch.Generator().manual_seed(seed)
        self._plan = Plan(dict.fromkeys(units, 1.0), "topk")
        passes = [*self._plan.get_passes(teacher), spell_pass("mod-expose", what="rows"), "mod-probe"]
        routers = self._plan.router_parameters
        self._library = teacher.compile_gradients(passes, ["mod.nudge.*", *routers])
        ports = self._library.kernels.inference.inputs
        # A router of zeros keeps its gate's stand-in gradient out of the stream.
        self._routers = {port.name: torch.zeros(port.shape) for port in ports if port.name in routers}
        self._defaults = self._library.kernels.get_defaults(port.name for port in ports)
        self._nudges = [port for port in ports if port.name.startswith("mod.nudge.")]
        self._parts: dict[Unit, list[Reading]] = defaultdict(list)
        self.bytes_per_token = 2 * sum(port.shape[2] for port in self._nudges)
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
        for unit in self._plan.capacities:
            label = self._plan.get_label(unit)
            real = get_selected(outputs[f"mod.rows.{label}"], length)
            x, u = (outputs[f"mod.{kind}.{label}"].detach()[real].float() for kind in ("input", "update"))
            g = nudges[f"mod.nudge.{label}"].grad[real].float()
            self._parts[unit].append(Reading(torch.rms_norm(x, x.shape[1:], eps=1e-6).half(), (g * u).sum(1)))
        self.lengths += real.sum(1).tolist()

    def collect(self) -> Iterator[tuple[Unit, Reading]]:
        for unit in self._plan.capacities:
            yield unit, Reading(*map(torch.cat, zip(*self._parts.pop(unit), strict=True)))
