"""The runs of the paper's study."""

from dataclasses import dataclass
from typing import Any

# Training FLOPs, and models as (width, blocks). Comparisons take the middle budget and `MIDDLE`.
BUDGETS = (3e12, 9e12, 27e12)
SIZES = ((32, 4), (64, 4), (96, 4), (128, 4), (160, 6))
MIDDLE, SEEDS = SIZES[2], range(3)

_PAPER = {"preset": "paper", "select": "predictor"}
_EXPERTS = {"experts": 4}
# Every other block's experts take an eighth of the tokens between them.
_SPARSE = _EXPERTS | {"capacity": ["1/4", "1/32"] * (MIDDLE[1] // 2)}
DENSE, MOD, RANDOM, AUXILIARY = "Dense", "MoD", "MoD, random routing", "MoD, auxiliary loss"
MIXTURES = ("Experts", "Staged MoDE", "Integrated MoDE", "Experts, lower capacity")
CAPACITIES = {
    (capacity, blocks): MOD if (capacity, blocks) == (0.125, "odd") else f"MoD, {capacity:.1%}, {blocks} blocks"
    for blocks in ("odd", "all")
    for capacity in (0.125, 0.5, 0.95)
}
# The options of `Module`. A predictor's loss does not reach the model, so MoD itself trains as if it had none.
VARIANTS: dict[str, dict[str, Any]] = {
    DENSE: {},
    RANDOM: {"routing": {"preset": "paper", "router": "random"}},
    AUXILIARY: {"routing": _PAPER | {"select": "threshold"}},
    MIXTURES[0]: {"experts": _EXPERTS},
    MIXTURES[1]: {"experts": _EXPERTS, "routing": {"preset": "paper"}},
    MIXTURES[2]: {"experts": _SPARSE | {"no_op": True}},
    MIXTURES[3]: {"experts": _SPARSE},
}
VARIANTS |= {name: {"routing": _PAPER | {"capacity": c, "blocks": blocks}} for (c, blocks), name in CAPACITIES.items()}


@dataclass(frozen=True)
class Run:
    variant: str
    seed: int = 0
    size: tuple[int, int] = MIDDLE
    flops: float = BUDGETS[1]

    @property
    def name(self) -> str:
        words = "".join(c if c.isalnum() else " " for c in self.variant).lower().split()
        return "-".join([*words, "{}x{}".format(*self.size), f"{self.flops:.0e}", str(self.seed)])


def get_curve(variant: str, flops: float) -> list[Run]:
    """Over four sizes. The largest budget leaves out the smallest model, and the others the largest."""
    return [Run(variant, 0, size, flops) for size in (SIZES[1:] if flops == BUDGETS[-1] else SIZES[:-1])]


def get_seeds(variant: str) -> list[Run]:
    return [Run(variant, seed) for seed in SEEDS]


def list_runs() -> list[Run]:
    """Longest first, so that the processes end together."""
    runs = [run for flops in BUDGETS for variant in (DENSE, MOD) for run in get_curve(variant, flops)]
    runs += [run for variant in (DENSE, MOD, RANDOM, AUXILIARY, *MIXTURES) for run in get_seeds(variant)]
    runs += map(Run, CAPACITIES.values())
    return sorted(dict.fromkeys(runs), key=lambda run: -run.flops)
