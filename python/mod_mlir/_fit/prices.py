"""What each way to shrink a unit saves, in FLOPs or in measured time."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from .._model import Model
from .data import Batch
from .plan import Plan, Price, Prices, get_cheap_rank
from .pruning import list_widths
from .teacher import TINY_CAPACITY, Saving, Teacher, Unit
from .timing import time_in_turns

# However the timings fall: a unit takes this share of what its FLOPs suggest, and its router this share of that.
_LEAST_PACE, _LEAST_TOLL = 0.05, 0.02


def price_flops(teacher: Teacher, savings: Mapping[Unit, Saving], typical: Batch, width: int) -> Prices:
    """As shares of the blocks' FLOPs. The cheap update's rank follows `width`, and 0 is none."""
    toll = 4 * width * get_cheap_rank(width) / teacher.count_flops(typical)
    return {unit: Price(each.skipped, each.off, 1, toll) for unit, each in savings.items()}


def price_time(
    teacher: Teacher,
    flops: Prices,
    reads: Mapping[Unit, float],
    whole: Plan,
    batches: Sequence[Batch],
    rounds: Iterable[object],
) -> Prices:
    """As shares of the dense model's time. `whole` has every router and every channel that a plan may have.

    Units of one kind are taken to share a pace. A dense unit already runs on only that share of the tokens which it
    `reads`.
    """
    units = sorted(whole.capacities)
    loaders = {"dense": partial(teacher.load, teacher.shipped)}
    if units:
        passes = [*replace(whole, select="topk").route(teacher), "mod-add-controls"]
        routed = teacher.build(passes, "routed", teacher.precision)

        def load_without(kinds: Collection[str]) -> Model:
            model = teacher.load(routed)
            model.set_controls([TINY_CAPACITY if unit.kind in kinds else 1 for unit in units])
            return model

        loaders["routed"] = partial(load_without, [])
        loaders |= {unit.kind: partial(load_without, [unit.kind]) for unit in units}
    least = {unit: list_widths(count)[-1] for unit, count in whole.widths.items()}
    if least:
        pruned = teacher.build(Plan({}, widths=least).prune(teacher), "pruned", teacher.precision)
        loaders["pruned"] = partial(teacher.load, pruned)
    seconds = time_in_turns(teacher, loaders, batches, rounds)
    times = {name: float((each / seconds["dense"]).quantile(0.5)) for name, each in seconds.items()}

    def get_pace(kind: str) -> float:
        work = sum(flops[unit].skipped for unit in units if unit.kind == kind)
        return max((times["routed"] - times[kind]) / work, _LEAST_PACE) if work else 1

    prices: Prices = {}
    for unit, price in flops.items():
        pace = get_pace(unit.kind)
        skipped = pace * price.skipped * reads[unit]
        toll = max((times.get("routed", 1) - 1) / max(len(units), 1), _LEAST_TOLL * pace * price.skipped)
        prices[unit] = Price(skipped, skipped + pace * (price.off - price.skipped), 1, toll)
    expected = sum(prices[unit].off * (1 - count / whole.widths[unit]) for unit, count in least.items())
    elastic = min(max((1 - times["pruned"]) / expected, _LEAST_PACE), 1.1) if expected else 1
    return {unit: price._replace(elastic=elastic) for unit, price in prices.items()}
