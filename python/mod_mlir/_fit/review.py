"""The measurements of a finished fit."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from .clock import Clock
from .data import Data
from .exam import MOST_BATCHES, Exam, Marks, Paper, Score
from .plan import Plan
from .ranking import flatten
from .result import Figures
from .teacher import Teacher, Unit, call
from .timing import time_in_turns
from .usage import Observer, Usage, find_collapses

_MAPS, _MAP_TOKENS, _OBSERVED_BATCHES = 3, 64, 24
_TIMED_BATCHES, _LEAST_TURNS, _MOST_TURNS = 4, 3, 5


class RouteMap(NamedTuple):
    tokens: list[str]
    routes: dict[Unit, Tensor]


class Build(NamedTuple):
    is_fitted: bool
    precision: str | None
    """None is the model's own."""


@dataclass
class Review:
    plan: Plan
    marks: Marks
    """Of the fitted model as it will ship, on held-back data."""
    dense: Marks
    figures: dict[Build, Figures]
    speed_ups: tuple[float, float, float]
    """The least, the median and the greatest, over the dense model at the same precision."""
    usage: Usage
    maps: list[RouteMap] = field(default_factory=list)
    second: dict[str, tuple[Score, Score]] = field(default_factory=dict)
    """The dense model's and the fitted one's, by the data's name."""
    warnings: list[str] = field(default_factory=list)


def time_builds(teacher: Teacher, libraries: Mapping[Build, Path], data: Data, clock: Clock) -> dict[Build, Tensor]:
    """Each turn's seconds, on batches that span the lengths."""
    batches = list(itertools.islice(flatten(data).batches(), _TIMED_BATCHES))
    turns = clock.ration(range(_MOST_TURNS), 0.03, "timing", _LEAST_TURNS)
    return time_in_turns(teacher, {key: partial(teacher.load, each) for key, each in libraries.items()}, batches, turns)


def _spread(ratios: Tensor) -> tuple[float, float, float]:
    return float(ratios.min()), float(ratios.quantile(0.5)), float(ratios.max())


def _draw_maps(observer: Observer, data: Data) -> Iterator[RouteMap]:
    source = data.source
    for sample in data.samples[:_MAPS]:
        routes = observer.find_routes(source.collate([sample] * (source.batch_size or 1)))
        tokens = source.name_tokens(sample) or [str(i) for i in range(min(map(len, (r[0] for r in routes.values()))))]
        tokens = tokens[:_MAP_TOKENS]
        yield RouteMap(tokens, {unit: selected[0, : len(tokens)] for unit, selected in routes.items()})


class Reviewer:
    def __init__(self, teacher: Teacher, held: Data, clock: Clock, share: float, is_strict: bool) -> None:
        self._teacher, self._held, self._clock, self._share = teacher, held, clock, share
        self.exam = Exam(teacher, held, clock, share, is_strict)

    def mark(self, passes: Sequence[str]) -> Marks:
        teacher = self._teacher
        self._clock.show("scoring on held-back data")
        self._library = teacher.build(passes, "fitted", teacher.precision) if passes else teacher.shipped
        return self.exam.mark(partial(call, teacher.load(self._library)))

    def review(self, plan: Plan, passes: Sequence[str], marks: Marks, low: str | None, second: Data | None) -> Review:
        """Of the model that was marked last. `low` is a further precision to try."""
        teacher, clock, paper = self._teacher, self._clock, self.exam.paper
        dense, shipped, fitted = Build(False, None), Build(False, teacher.precision), Build(True, teacher.precision)
        libraries = {dense: teacher.original, shipped: teacher.shipped, fitted: self._library}
        for build in [Build(is_fitted, each) for is_fitted in (False, True) for each in (None, low) if low]:
            if build not in libraries:
                clock.show("compiling for the report")
                name = f"{'fitted' if build.is_fitted else 'dense'}.{build.precision}"
                libraries[build] = teacher.build(passes if build.is_fitted else [], name, build.precision)
        scores = {dense: paper.dense, fitted: marks.score}
        scores |= {key: paper.mark(partial(call, teacher.load(libraries[key]))) for key in libraries.keys() - scores}
        seconds = time_builds(teacher, libraries, self._held, clock)
        builds = sorted(libraries, key=lambda each: (each.is_fitted, each.precision or ""))
        figures = {key: Figures(scores[key].quality, _spread(seconds[dense] / seconds[key])) for key in builds}
        speed_ups = _spread(seconds[shipped] / seconds[fitted]) if passes else (1, 1, 1)
        found = Review(plan, marks, self.exam.dense, figures, speed_ups, Usage(plan))
        if second:
            other = Paper(teacher, second, clock, self._share, MOST_BATCHES)
            teacher.release()
            found.second[second.source.name] = other.dense, other.mark(partial(call, teacher.load(self._library)))
        if plan.capacities:
            self._observe(found, Observer(teacher, plan, passes), second)
        return found

    def _observe(self, found: Review, observer: Observer, second: Data | None) -> None:
        def observe(data: Data, where: str) -> Usage:
            batches = itertools.islice(flatten(data).batches(), _OBSERVED_BATCHES)
            usage = observer.observe(self._clock.ration(batches, self._share / 2, "counting the tokens", least=4))
            found.warnings += find_collapses(usage, where)
            return usage

        found.usage = observe(self._held, "held-back data")
        found.maps = list(_draw_maps(observer, flatten(self._held)))
        if second:
            observe(second, second.source.name)
