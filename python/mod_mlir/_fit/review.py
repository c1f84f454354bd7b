"""The measurements that a report shows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .clock import Clock
from .data import Batch, Data
from .plan import Plan
from .scores import Candidate, Score, evaluate, find_collapses
from .student import Student
from .teacher import Teacher, Unit, call

# How many tokens the fitted model's neighbours skip, as multiples of what it does.
_NEIGHBOURS = (0.5, 1.5)
BUILDS = len(_NEIGHBOURS) + 2
_MAPS, _MAP_TOKENS, _MOST_BATCHES = 3, 64, 32


class RouteMap(NamedTuple):
    tokens: list[str]
    routes: dict[Unit, Tensor]


@dataclass
class Review:
    data: str
    score: Score
    """Of the fitted model, on held-back data."""
    neighbours: list[Score]
    dense_seconds: float
    """On the same data, of the faster of the dense model and one that skips only padding."""
    maps: list[RouteMap]
    others: dict[str, Score]
    """By what the data is."""
    warnings: list[str]


def _draw_maps(fitted: Candidate, data: Data) -> Iterator[RouteMap]:
    source = data.source
    for sample in data.samples[:_MAPS]:
        routes = fitted.get_routes(call(fitted.model, source.collate([sample] * (source.batch_size or 1))))
        tokens = source.name_tokens(sample) or [str(i) for i in range(min(map(len, (r[0] for r in routes.values()))))]
        tokens = tokens[:_MAP_TOKENS]
        yield RouteMap(tokens, {unit: selected[0, : len(tokens)] for unit, selected in routes.items()})


def _vary_length(held: Data) -> Iterator[tuple[str, Data]]:
    typical = held.source.count_tokens(held.get_typical())
    for length in (typical // 4, 2 * typical, 4 * typical):
        if length >= 4 and (source := held.source.recut(held.samples, length)):
            yield f"Held-back text, cut to {length} tokens", Data.shuffle(source, 0)


def review(
    teacher: Teacher, student: Student, fitted: Candidate, held: Data, second: Data | None, clock: Clock, share: float
) -> Review:
    """Takes about `share` of the clock's time, besides compiling."""

    def take(data: Data, part: float) -> Iterator[Batch]:
        return clock.ration(itertools.islice(data.batches(), _MOST_BATCHES), part * share, "scoring for the report")

    plans = [student.plan.scale(factor) for factor in _NEIGHBOURS if student.plan.active]
    neighbours = [Candidate.compile(teacher, plan, student.get_passes(plan)) for plan in plans]
    whole = Plan({Unit(block, "block"): 1.0 for block in range(teacher.blocks)}, "topk")
    unpadded = Candidate.compile(teacher, whole, whole.get_passes(teacher, keys="routed"))
    score, baseline, *curve = evaluate(teacher, [fitted, unpadded, *neighbours], take(held, 0.6))

    extra = list(_vary_length(held)) + ([(second.source.name, second)] if second else [])
    others = {name: evaluate(teacher, [fitted], take(data, 0.4 / len(extra)))[0] for name, data in extra}
    warnings = find_collapses(score, "held-back data")
    if second:
        warnings += find_collapses(others[second.source.name], second.source.name)
    dense_seconds = min(baseline.seconds, score.dense_seconds)
    return Review(held.source.name, score, curve, dense_seconds, list(_draw_maps(fitted, held)), others, warnings)
