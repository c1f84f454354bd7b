"""What a fit may do to each unit, and the passes that do it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .pruning import Channels
from .teacher import TINY_CAPACITY, Teacher, Unit, spell_pass


class Price(NamedTuple):
    """Shares of what the dense model costs."""

    skipped: float
    """Saved if every token skips the unit, but still supplies its key and value."""
    off: float
    """Saved if they do not."""
    elastic: float
    """The part of `off` that shrinks with the unit's width."""
    toll: float
    """What a router and its cheap update cost."""

    def save(self, taken: float, width: float, has_keys: bool) -> float:
        """If the unit takes that share of the tokens, and keeps that of its width."""
        narrowing = (1 - width) * self.elastic
        return narrowing * self.off + (1 - taken) * (self.skipped if has_keys else self.off) * (1 - narrowing)


class Choice(NamedTuple):
    """One way to shrink a unit."""

    capacity: float
    """0 switches it off, and 1 needs no router."""
    saving: float
    damage: float
    """The loss that routing is expected to add."""
    width: int | None = None
    """The heads or columns that stay, if it is pruned."""
    pruning_damage: float = 0


class Finding(NamedTuple):
    """Of one unit."""

    router: Tensor
    """A weight, whose scores have a deviation of 1."""
    spread: Tensor
    """The deviation of each of its inputs."""
    choices: list[Choice]
    otherwise: tuple[Tensor, Tensor] | None = None
    """The factors of a cheap update, for the tokens that skip."""
    channels: Channels | None = None


class Style(NamedTuple):
    """What holds for all units alike, and is settled by trying it."""

    balance: float = 1
    """Weighs the damage of pruning against that of routing."""
    keys: str = "all"
    """Or separate; or routed, under which routes are nested, so that a token leaves for good."""
    only: str = ""
    """An input whose tokens of type 1 alone are routed."""
    exempt: float = 0
    """The share of the other tokens."""


Prices = dict[Unit, Price]
Survey = dict[Unit, Finding]


def get_cheap_rank(width: int) -> int:
    return width // 16


def get_selected(rows: Tensor, length: int) -> Tensor:
    """Exposed rows, as a mask."""
    return torch.zeros(len(rows), length + 1, dtype=torch.bool).scatter_(1, rows % (length + 1), True)[:, :length]


@dataclass(frozen=True)
class Plan:
    """A unit that is off keeps a router that selects nothing, but for the first token of a causal model."""

    capacities: dict[Unit, float]
    """Of the routed units, as shares of all real tokens."""
    select: str = "topk"
    widths: dict[Unit, int] = field(default_factory=dict)
    """Of every unit that could be pruned, so that its weights have the same names and order in all plans."""
    cheap_rank: int = 0
    style: Style = Style()  # noqa: RUF009

    @property
    def active(self) -> list[Unit]:
        return [unit for unit, capacity in self.capacities.items() if capacity]

    @property
    def is_nested(self) -> bool:
        return self.style.keys == "routed"

    def get_label(self, unit: Unit) -> str:
        """What the compiler calls the unit's router."""
        return str(unit) if sum(other.block == unit.block for other in self.capacities) > 1 else str(unit.block)

    def name_router(self, unit: Unit) -> tuple[str, str]:
        """The weight and the bias that converting gives the unit."""
        return f"mod.router.{self.get_label(unit)}.weight", f"mod.router.{self.get_label(unit)}.bias"

    @property
    def router_parameters(self) -> list[str]:
        return [name for unit in self.capacities for name in self.name_router(unit)]

    def get_own_capacities(self) -> dict[Unit, float]:
        """As shares of the tokens that each router sees."""
        exempt = self.style.exempt
        seen = [1, *self.capacities.values()] if self.is_nested else itertools.repeat(1)
        return {
            unit: max(round((capacity - exempt) / (before - exempt), 3), TINY_CAPACITY)
            for (unit, capacity), before in zip(self.capacities.items(), seen, strict=False)
        }

    def get_cost(
        self, prices: Prices, channels: Mapping[Unit, int], shares: Mapping[Unit, float] | None = None
    ) -> float:
        """What is left of the dense model's, if the units take those `shares` of the tokens, or their capacities."""
        cost, shares = 1.0, shares or self.capacities
        for unit, price in prices.items():
            width = self.widths[unit] / channels[unit] if unit in self.widths else 1
            cost -= price.save(shares.get(unit, 1), width, self.capacities.get(unit) != 0 and not self.is_nested)
            cost += price.toll * (unit in self.capacities and self.cheap_rank > 0)
        return cost

    def prune(self, teacher: Teacher, **more: str) -> list[str]:
        def count(kind: str) -> list[int]:
            return [self.widths.get(Unit(block, kind), 0) for block in range(teacher.blocks)]

        return [spell_pass("mod-prune", heads=count("attention"), columns=count("mlp"), **more)] if self.widths else []

    def route(self, teacher: Teacher) -> list[str]:
        if not self.capacities:
            return []
        off = [unit for unit, capacity in self.capacities.items() if not capacity]
        kinds: dict[int, str] = {}
        for unit in self.capacities:
            kinds[unit.block] = "both" if unit.block in kinds else unit.kind
        keyless = {unit.block for unit in off if unit.kind != "mlp" and not teacher.has_cache}
        keys = {unit.block: self.style.keys for unit in self.active if unit.kind != "mlp"}
        convert = spell_pass(
            "mod-convert",
            blocks=list(kinds),
            unit=list(kinds.values()),
            capacity=list(self.get_own_capacities().values()),
            keys=["routed" if block in keyless else keys.get(block, "all") for block in kinds],
            select=self.select,
            keep_first=1,
            keep_last=int(teacher.pools_last),
            gate="one",
            router="normed",
            nested=self.is_nested,
            **({"only": f"{self.style.only}:1"} if self.style.only else {}),
            **({"otherwise": "linear", "rank": str(self.cheap_rank)} if self.cheap_rank else {}),
        )
        first = int(teacher.is_causal)
        return [convert] + [
            spell_pass("mod-set", blocks=blocks, unit=kind, select="threshold", keep_first=first, keep_last=0)
            for kind in ("attention", "mlp", "block")
            if (blocks := [unit.block for unit in off if unit.kind == kind])
        ]
