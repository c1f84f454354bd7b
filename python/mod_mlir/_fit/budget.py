"""Whether a model keeps within --quality or --max-loss, and by how much."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .exam import Marks
from .objective import Objective
from .options import Options

# The share of a string's tokens that a model may fail to copy beyond the dense one, however strict the budget.
MOST_LOST_COPIES = 0.03


def get_quality(options: Options, objective: Objective) -> float | None:
    """None under another budget."""
    if options.flops or options.max_loss or options.speed_up:
        return None
    return options.quality or objective.safe_quality


class Budget(NamedTuple):
    quality: float | None
    max_loss: float | None

    def get_room(self, marks: Marks, dense: Marks, caution: float) -> float:
        """How many times as much damage the model could bear. It is within the budget from 1 on.

        Its quality is taken to be `caution` deviations below the measured one. The few samples of other lengths need
        only make the budget plausible.
        """
        if self.quality is None:
            assert self.max_loss
            return self.max_loss / max(marks.score.loss, 1e-12)
        # Answers change in proportion to the errors, and damage is their square.
        return min(min(self._compare_misses(marks, dense, caution)), 1e6) ** 2

    def _compare_misses(self, marks: Marks, dense: Marks, caution: float) -> Iterator[float]:
        assert self.quality

        def divide(allowed: float, missed: float) -> float:
            return allowed / missed if missed > 0 else math.inf

        yield divide(1 - self.quality, 1 - marks.score.quality.bound(-caution))
        for score in marks.lengths.values():
            yield divide(1 - self.quality, 1 - score.quality.bound(2 - caution))
        if marks.copying is not None and dense.copying is not None:
            yield divide(max(MOST_LOST_COPIES, (1 - self.quality) / 2), dense.copying - marks.copying)
