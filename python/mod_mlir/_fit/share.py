"""A share of the dense model's answers, and how far it can be trusted."""

import math
from typing import NamedTuple

# Deviations that hold 99% of a normal distribution.
_SURE = 2.576


class Share(NamedTuple):
    mean: float
    size: int
    """How many samples, queries or tokens it rests on."""
    weight: float
    """So many independent answers, each right or wrong, would be as precise."""

    def bound(self, deviations: float) -> float:
        """An end of Wilson's interval, which stays honest near 100%. Negative `deviations` give the lower one."""
        z, n, p = deviations, self.weight, self.mean
        return (p + z * z / (2 * n) + z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))) / (1 + z * z / n)

    @property
    def interval(self) -> tuple[float, float]:
        """At 99%."""
        return self.bound(-_SURE), self.bound(_SURE)

    def __str__(self) -> str:
        return "{:.1%} ({:.1%} to {:.1%})".format(self.mean, *self.interval)
