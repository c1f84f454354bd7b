"""How a model does on data that it never learned from, beside the dense one."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .clock import Clock
from .data import Data
from .lessons import Copying, Lesson, Runner, find_surprises, teach, vary_length
from .share import Share
from .teacher import Teacher, call

# The most batches of a model that answers once for each sample. One with an answer for each token needs fewer, and so
# do other lengths.
MOST_BATCHES, _FEW_BATCHES, _LEAST_BATCHES = 256, 16, 6
# A share that decides something rests on so many samples, however long they take.
_LEAST_SAMPLES = 200


class Score(NamedTuple):
    quality: Share
    loss: float
    perplexity: float | None


class Marks(NamedTuple):
    score: Score
    """On the data as it is."""
    lengths: Mapping[int, Score]
    copying: float | None


def _summarize(quality: Share, loss: float, surprises: Sequence[Tensor]) -> Score:
    joined = torch.cat(list(surprises))
    return Score(quality, loss, float(joined.mean().exp()) if len(joined) else None)


class Paper:
    """The dense model's answers to some data."""

    def __init__(self, teacher: Teacher, data: Data, clock: Clock, share: float, most: int, samples: int = 0) -> None:
        """Has at `most` so many batches, and enough for that many `samples` even if it is out of time."""
        groups = list(itertools.islice(data.group(), min(most, _FEW_BATCHES) if teacher.predicts_tokens else most))
        least = bisect.bisect_left(list(itertools.accumulate(map(len, groups))), samples) + 1
        least = max(least, _LEAST_BATCHES)
        batches = clock.ration(map(data.source.collate, groups), share, "asking the dense model", least)
        self._teacher = teacher
        self.lessons: list[Lesson] = teach(teacher, partial(call, teacher.dense), ((each, True) for each in batches))
        self._answers = torch.cat([each.answers for each in self.lessons])
        whole = teacher.objective.compare(self._answers, self._answers)
        self.dense = _summarize(whole, 0, [each.surprises for each in self.lessons])

    def mark(self, run: Runner) -> Score:
        objective, answers, losses, surprises = self._teacher.objective, [], [], []
        for lesson in self.lessons:
            rows = objective.get_rows(run(lesson.batch), lesson.batch)
            answers.append(objective.get_answers(rows))
            losses.append(objective.measure(rows, lesson.rows))
            surprises.append(find_surprises(self._teacher, rows, lesson.batch))
        quality = objective.compare(torch.cat(answers), self._answers)
        return _summarize(quality, float(torch.cat(losses).mean()), surprises)


class Exam:
    """The data, in a `share` of the time, and strings to copy. A strict exam has other lengths too."""

    def __init__(self, teacher: Teacher, data: Data, clock: Clock, share: float, is_strict: bool) -> None:
        self.paper = Paper(teacher, data, clock, share, MOST_BATCHES, _LEAST_SAMPLES * is_strict)
        others = vary_length(teacher, data) if is_strict else {}
        self._others = {n: Paper(teacher, each, clock, share / 4, _FEW_BATCHES) for n, each in others.items()}
        self._copying = Copying(teacher, data, seed=0)
        lengths = {length: paper.dense for length, paper in self._others.items()}
        self.dense = Marks(self.paper.dense, lengths, self._copying.measure(partial(call, teacher.dense)))
        teacher.release()

    def mark(self, run: Runner) -> Marks:
        lengths = {length: paper.mark(run) for length, paper in self._others.items()}
        return Marks(self.paper.mark(run), lengths, self._copying.measure(run))
