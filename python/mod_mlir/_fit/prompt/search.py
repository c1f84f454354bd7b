"""Finds the units that a prompt needs, by trying plans out, each with a regression of its own.

The start is the first units, as many as the budget has room for. Later attentions can matter far more than their FLOPs:
a head that writes each token's predecessor into it does what no regression on the token can, and copying rests on it.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._controls import CONTROLS
from ..data import Batch
from ..teacher import NO_DROPOUT, Teacher, Unit, call, spell_pass
from .judge import Judge, Tutor, Verdict, keep_following
from .keys import Projections, split
from .plan import Needed, Units
from .windows import Lengths, Windows

# A few windows rank plans well enough. It takes many more to say whether one of them copies.
_REGRESSED_WINDOWS, _JUDGED_WINDOWS, _MORE_REGRESSED_WINDOWS = 12, 6, 16
# So many units are tried for each one that is swapped in or out.
_RUNNERS_UP = 3


class Search:
    def __init__(
        self, teacher: Teacher, tutor: Tutor, units: Units, keys: Projections, windows: Windows, lengths: Lengths
    ) -> None:
        self._units, self._keys, self._windows, self._lengths = units, keys, windows, lengths
        batches = list(itertools.islice(windows.sample(lengths.short), _REGRESSED_WINDOWS))
        batch = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
        self._lessons = [(batch, keys.read_dense(batch, frozenset()))]
        self._judge = Judge(tutor, itertools.islice(windows.mix(lengths.short), _JUDGED_WINDOWS))
        # Training makes inputs of the projections. Their gradients are then dropped.
        self._model = teacher.compile(
            [
                *units.route_all(lengths.kept + lengths.following - 1),
                keep_following(teacher, lengths.following),
                spell_pass("mod-grad", wrt="mod.separate.*", train=True),
                spell_pass("mod-outputs", names=teacher.objective.outputs[0]),
            ]
        )
        self._verdicts: dict[Needed, Verdict] = {}
        self._worths: dict[Unit, float] = {}
        """The loss that a unit was last seen to spare, for its FLOPs."""

    def sharpen(self, judge: Judge, needed: Needed) -> None:
        """From now on, plans that include `needed` are measured more closely, and no others at all."""
        batches = self._windows.sample(self._lengths.longest, self._lengths.middle)
        self._lessons += [
            (batch, self._keys.read_dense(batch, needed))
            for batch in itertools.islice(batches, _MORE_REGRESSED_WINDOWS)
        ]
        self._judge, self._verdicts = judge, {}

    def measure(self, needed: Needed) -> Verdict:
        if needed in self._verdicts:
            return self._verdicts[needed]
        matrices = self._keys.regress(self._keys.add_up(self._lessons, needed))
        given = self._keys.copies | split(matrices) | NO_DROPOUT
        given[CONTROLS] = torch.tensor(self._units.get_controls(needed))
        given = {port.name: given[port.name].contiguous() for port in self._model._inputs if port.name in given}

        def run(batch: Batch) -> Tensor:
            (logits,) = call(self._model, batch | given).values()
            return logits[0].float()

        return self._verdicts.setdefault(needed, self._judge(run))

    def _fits(self, needed: Needed, flops: float) -> bool:
        return self._units.count_flops(needed) <= flops

    def meet(self, flops: float) -> Needed:
        optional = self._units.optional
        firsts = (frozenset(optional[:count]) for count in range(len(optional) + 1))
        return max((each for each in firsts if self._fits(each, flops)), key=len, default=frozenset())

    def complete(self, needed: Needed, is_enough: Callable[[Verdict], bool]) -> Needed:
        """`needed`, and as few of the first units as are enough with no training."""
        others = [unit for unit in self._units.optional if unit not in needed]
        plans = [needed.union(others[:count]) for count in range(len(others) + 1)]

        def suffices(count: int) -> bool:
            return is_enough(self.measure(plans[count]))

        # Few are likely to be missing, so the count grows fourfold until it suffices.
        least = most = 0
        while most < len(others) and not suffices(most):
            least, most = most + 1, min(4 * most + 3, len(others))
        return plans[bisect.bisect_left(range(most), True, least, key=suffices)]

    def _weigh(self, needed: Needed, unit: Unit) -> None:
        spared = self.measure(needed - {unit}).loss - self.measure(needed | {unit}).loss
        self._worths[unit] = spared / self._units.costs[unit]

    def _list_additions(self, needed: Needed) -> list[Unit]:
        """The next unit, and then the attentions."""
        others = [unit for unit in self._units.optional if unit not in needed]
        return others[:1] + [unit for unit in others[1:] if unit.kind != "mlp"]

    def survey(self, needed: Needed) -> Iterator[None]:
        """Weighs one unit at a time, from the edge of `needed` outwards."""
        removals = sorted((unit for unit in needed if unit.block), key=lambda unit: (unit.kind != "mlp", -unit.block))
        for pair in itertools.zip_longest(self._list_additions(needed), removals):
            for unit in filter(None, pair):
                self._weigh(needed, unit)
                yield

    def _list_swaps(self, needed: Needed, flops: float) -> Iterator[Needed]:
        """A unit of high worth comes in, and those of the least make room."""
        ranked = sorted(self._worths, key=self._worths.__getitem__)
        removals = [unit for unit in ranked if unit in needed]
        for spared in range(_RUNNERS_UP):
            for added in [unit for unit in reversed(ranked) if unit not in needed][:_RUNNERS_UP]:
                other = needed | {added}
                for removed in removals[spared:]:
                    other -= set() if self._fits(other, flops) else {removed}
                if self._fits(other, flops):
                    yield other

    def improve(self, needed: Needed, flops: float) -> Iterator[Needed]:
        """After each trial, the best plan so far."""
        tried = {needed}
        yield needed
        while other := next((each for each in self._list_swaps(needed, flops) if each not in tried), None):
            tried.add(other)
            needed = min(needed, other, key=lambda each: self.measure(each).loss)
            yield needed
