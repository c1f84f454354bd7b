"""Which units are routed, and at what capacities."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._tools import Error
from .teacher import TINY_CAPACITY, Saving, Teacher, Unit, spell_pass

# Savings are rounded down to multiples of 1 / _STEPS.
_STEPS = 20000


class Choice(NamedTuple):
    """One way to route a unit."""

    capacity: float
    """0 switches it off."""
    saving: float
    damage: float
    """The loss that it is expected to add."""


class Finding(NamedTuple):
    """Of one unit."""

    router: Tensor
    """A weight, whose scores have a deviation of 1."""
    spread: Tensor
    """The deviation of each of its inputs."""
    choices: list[Choice]


Survey = dict[Unit, Finding]


def get_selected(rows: Tensor, length: int) -> Tensor:
    """Exposed rows, as a mask."""
    return torch.zeros(len(rows), length + 1, dtype=torch.bool).scatter_(1, rows % (length + 1), True)[:, :length]


def count_flops(savings: Mapping[Unit, Saving], plan: "Plan", shares: Mapping[Unit, float]) -> float:
    """The share of the blocks' FLOPs that is left, if each unit takes that share of the tokens."""
    return 1 - sum(
        (1 - shares[unit]) * (savings[unit].skipped if capacity else savings[unit].off)
        for unit, capacity in plan.capacities.items()
    )


@dataclass(frozen=True)
class Plan:
    """A unit that is off keeps a router that selects nothing, but for the first token of a causal model."""

    capacities: dict[Unit, float]
    select: str

    @property
    def active(self) -> list[Unit]:
        return [unit for unit, capacity in self.capacities.items() if capacity]

    def get_label(self, unit: Unit) -> str:
        """What the compiler calls the unit's router."""
        return str(unit) if sum(other.block == unit.block for other in self.capacities) > 1 else str(unit.block)

    def name_router(self, unit: Unit) -> tuple[str, str]:
        """The weight and the bias that converting gives the unit."""
        return f"mod.router.{self.get_label(unit)}.weight", f"mod.router.{self.get_label(unit)}.bias"

    @property
    def router_parameters(self) -> list[str]:
        return [name for unit in self.capacities for name in self.name_router(unit)]

    def scale(self, factor: float) -> Self:
        """Skips `factor` times as many tokens in each active unit."""
        scaled = {unit: max(round(1 - factor * (1 - self.capacities[unit]), 3), 0.01) for unit in self.active}
        return replace(self, capacities=self.capacities | scaled)

    def get_passes(self, teacher: Teacher, keys: str = "all") -> list[str]:
        units = sorted(self.capacities)
        off = [unit for unit in units if not self.capacities[unit]]
        kinds: dict[int, str] = {}
        for unit in units:
            kinds[unit.block] = "both" if unit.block in kinds else unit.kind
        keyless = {unit.block for unit in off if unit.kind != "mlp" and not teacher.has_cache}
        convert = spell_pass(
            "mod-convert",
            blocks=list(kinds),
            unit=list(kinds.values()),
            capacity=[self.capacities[unit] or TINY_CAPACITY for unit in units],
            keys=["routed" if block in keyless else keys for block in kinds],
            select=self.select,
            keep_first=1,
            keep_last=int(teacher.pools_last),
            gate="one",
            router="normed",
        )
        first = int(teacher.is_causal)
        return [convert] + [
            spell_pass("mod-set", blocks=blocks, unit=kind, select="threshold", keep_first=first, keep_last=0)
            for kind in ("attention", "mlp", "block")
            if (blocks := [unit.block for unit in off if unit.kind == kind])
        ]


class Frontier:
    """The least damage for every saving, as a knapsack: damages are taken to add up."""

    def __init__(self, choices: Mapping[Unit, list[Choice]], select: str) -> None:
        self._choices, self._select = choices, select
        self._damages = np.full(_STEPS + 1, np.inf)
        self._damages[0] = 0
        self._picks: dict[Unit, np.ndarray] = {}
        for unit, ways in choices.items():
            table = np.full((len(ways) + 1, _STEPS + 1), np.inf)
            table[-1] = self._damages
            for row, way in zip(table, ways, strict=False):
                if (steps := self._count_steps(way)) > 0:
                    row[steps:] = self._damages[:-steps] + way.damage
            self._picks[unit], self._damages = table.argmin(0), table.min(0)

    @classmethod
    def of(cls, survey: Survey, select: str) -> Self:
        return cls({unit: found.choices for unit, found in survey.items()}, select)

    @staticmethod
    def _count_steps(way: Choice) -> int:
        return int(way.saving * _STEPS)

    def meet(self, flops: float) -> Plan:
        """The least damage that leaves at most `flops`."""
        least = int(np.ceil((1 - flops) * _STEPS - 1e-6))
        if not np.isfinite(self._damages[least:]).any():
            floor = 1 - np.flatnonzero(np.isfinite(self._damages))[-1] / _STEPS
            raise Error(f"option '--flops': routing every unit still leaves {floor:.3f}, got {flops}")
        return self._trace(least + int(self._damages[least:].argmin()))

    def allow(self, damage: float) -> Plan:
        """The most saving within `damage`."""
        return self._trace(int(np.flatnonzero(self._damages <= damage)[-1]))

    def get_least_damage(self) -> float:
        """Of a plan that saves anything."""
        return float(self._damages[1:].min())

    def get_damage(self, plan: Plan) -> float:
        return sum(way.damage for way in self._find_ways(plan))

    def get_flops(self, plan: Plan) -> float:
        return 1 - sum(map(self._count_steps, self._find_ways(plan))) / _STEPS

    def _find_ways(self, plan: Plan) -> list[Choice]:
        return [way for unit, c in plan.capacities.items() for way in self._choices[unit] if way.capacity == c]

    def _trace(self, steps: int) -> Plan:
        capacities = {}
        for unit, ways in reversed(list(self._choices.items())):
            if (pick := self._picks[unit][steps]) < len(ways):
                capacities[unit] = ways[pick].capacity
                steps -= self._count_steps(ways[pick])
        return Plan(dict(sorted(capacities.items())), self._select)
