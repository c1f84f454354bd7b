"""How well a causal rule predicts top-k."""

import math
from dataclasses import astuple, dataclass


def _divide(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


@dataclass(frozen=True)
class RouterMetrics:
    """Counts of real tokens: a positive is one whose logit is above 0, and it is true if top-k selects the token.

    They add up over blocks and batches: `sum(metrics, RouterMetrics())`. A ratio of no tokens is NaN.
    """

    true_positives: int = 0
    false_positives: int = 0
    false_negatives: int = 0
    true_negatives: int = 0

    def __add__(self, other: "RouterMetrics") -> "RouterMetrics":
        return RouterMetrics(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def accuracy(self) -> float:
        return _divide(self.true_positives + self.true_negatives, sum(astuple(self)))

    @property
    def precision(self) -> float:
        return _divide(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> float:
        return _divide(self.true_positives, self.true_positives + self.false_negatives)

    def __str__(self) -> str:
        return f"accuracy {self.accuracy:.1%}, precision {self.precision:.1%}, recall {self.recall:.1%}"
