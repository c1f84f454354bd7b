"""Which units a prompt's tokens skip, and the passes that say so."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..teacher import TINY_CAPACITY, Saving, Unit, spell_pass
from .windows import Lengths

Needed = frozenset[Unit]
"""The units that every token takes."""


@dataclass(frozen=True)
class Units:
    costs: dict[Unit, float]
    """The share of the blocks' FLOPs that each unit takes for the tokens of a long prompt that could skip it."""

    @classmethod
    def of(cls, savings: Mapping[Unit, Saving], lengths: Lengths) -> "Units":
        share = 1 - (lengths.kept + 1) / lengths.longest
        return cls({unit: saving.skipped * share for unit, saving in savings.items()})

    @property
    def optional(self) -> list[Unit]:
        """All but the last block's, of which no key depends on the result."""
        return [unit for unit in self.costs if unit.block < max(self.costs).block]

    def get_skipped(self, needed: Needed) -> list[Unit]:
        return [unit for unit in self.costs if unit not in needed]

    def count_flops(self, needed: Needed, share: float = 0) -> float:
        """If a router takes that `share` of the prompt through the other units."""
        return 1 - (1 - share) * sum(self.costs[unit] for unit in self.get_skipped(needed))

    def find_share(self, needed: Needed, flops: float) -> float:
        """The inverse, which is negative if `needed` alone takes more."""
        return 1 - (1 - flops) / (1 - self.count_flops(needed))

    def get_controls(self, needed: Needed) -> list[list[float]]:
        """For the model of `route_all`."""
        return [[1.0 if unit in needed else TINY_CAPACITY, 0] for unit in self.costs]

    def route_all(self, keep_last: int) -> list[str]:
        """A model in which each run says what is needed."""
        unit = "block" if next(iter(self.costs)).kind == "block" else "both"
        convert = spell_pass("mod-convert", blocks="all", unit=unit, keys="separate", capacity=1, keep_last=keep_last)
        return [convert, "mod-add-controls"]

    def get_label(self, block: int) -> str:
        """Of its attention's router there."""
        return str(next(unit for unit in self.costs if unit.block == block))


def group(skipped: Collection[Unit]) -> dict[int, str]:
    """Each block's one routed unit."""
    kinds: dict[int, str] = {}
    for unit in skipped:
        kinds[unit.block] = "block" if unit.block in kinds else unit.kind
    return kinds


def route(skipped: Collection[Unit], keep_last: int, share: float) -> str:
    """With a `share`, the first router takes about that many more tokens, and the others follow it."""
    kinds = group(skipped)
    options = {"select": "threshold", "nested": True} if share else {"select": "none"}
    capacities = [max(round(share, 3), TINY_CAPACITY), *[1] * (len(kinds) - 1)]
    return spell_pass(
        "mod-convert",
        blocks=list(kinds),
        unit=list(kinds.values()),
        keys="separate",
        keep_last=keep_last,
        capacity=capacities,
        **options,
    )
