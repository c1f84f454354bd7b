"""The stages of a fit for prompts, in the time that it has."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..._files import replacing
from ..._model import Model
from ..._tools import Error
from ..data import Data
from ..job import SECONDS_BETWEEN_SAVES, Job
from ..result import FitResult, PromptFigures
from ..teacher import Unit
from . import report
from .figures import compare
from .judge import Judge, Tutor, Verdict
from .keys import Projections
from .plan import Needed, Units
from .search import Search
from .student import Student
from .windows import Lengths, Window, Windows

# Shares of the time.
_SURVEYING, _SWAPPING, _REGRESSING, _SCORING = 0.09, 0.05, 0.22, 0.06
# The share of a string's tokens that a model may fail to copy beyond the dense one. The search may lose more, since
# a longer regression and training win that back.
_MOST_LOST, _MOST_LOST_UNTRAINED = 0.03, 0.15
# The share of the time that is kept for a round with one unit more, if that is enough for one.
_RESERVE = 0.35
_MOST_REGRESSED, _ROUTER_WINDOWS, _MOST_SCORED, _WINDOWS_PER_STEP = 600, 6, 96, 2
_LEAST_SHARE = 0.01


@dataclass
class _State:
    """What a checkpoint holds."""

    needed: list[Unit]
    flops: float
    """The budget."""
    worths: dict[Unit, float]
    elapsed: float = 0
    steps: int = 0
    matrices: dict[str, Tensor] = field(default_factory=dict)


class PromptRun(Job):
    def _fit(self) -> FitResult:
        teacher, options, clock = self._teacher, self._options, self._clock
        if not teacher.generates or any(port.shape[1:] != (-1,) for port in teacher.inputs):
            raise Error("option '--route': prompt needs a causal language model that takes sequences of any length")
        self._lengths = lengths = Lengths(min(self._data.source.lengths))
        self._units = Units.of(self._savings, lengths)
        least = self._units.count_flops(frozenset())
        if options.flops and options.flops < least:
            raise Error(f"option '--flops': a prompt's keys and values, and its end, take {least:.3f} already")
        self._data, judged = self._data.split()
        self._windows = Windows(teacher, self._data, lengths, options.seed)
        clock.show("compiling for trials")
        self._tutor, self._keys = Tutor(teacher, lengths.following), Projections(teacher, self._units)
        self._search = Search(teacher, self._tutor, self._units, self._keys, self._windows, lengths)
        windows = Windows(teacher, judged, lengths, options.seed)
        kinds = [(lengths.short, False)] * 4 + [(lengths.short, True)] * 4 + [(lengths.longest, True)] * 5
        self._judge = Judge(self._tutor, itertools.starmap(windows.draw, [*kinds, (lengths.longest, False)]))

        if saved := self._checkpoint.load():
            self._state = _State(**saved)
            self._search.worths = self._state.worths
            clock.add(self._state.elapsed - clock.elapsed)
            clock.show(f"resuming from {self._checkpoint.path}")
            self._search.sharpen(self._judge, frozenset(self._state.needed))
        else:
            self._state = self._plan()
        return self._finish(self._train_until_it_copies())

    def _plan(self) -> _State:
        search, clock, most = self._search, self._clock, self._options.max_loss
        needed = search.meet(self._options.flops or 0)
        needed = search.complete(needed, lambda verdict: verdict.divergence <= most) if most else needed
        flops = self._options.flops or self._units.count_flops(needed)
        deque(clock.ration(search.survey(needed), _SURVEYING, "measuring the units"), maxlen=0)
        needed = deque(clock.ration(search.improve(needed, flops), _SWAPPING, "trying plans"), maxlen=1)[0]
        clock.show("finding the units that copying needs")
        search.sharpen(self._judge, needed)
        needed = search.complete(needed, lambda verdict: verdict.lost_copies <= _MOST_LOST_UNTRAINED)
        return _State(sorted(needed), flops, search.worths)

    def _save(self) -> None:
        self._state.elapsed = self._clock.elapsed
        self._checkpoint.save(vars(self._state))

    def _make_student(self, needed: Needed) -> Student:
        """What the units leave of the budget goes to a router."""
        keys, units, lengths = self._keys, self._units, self._lengths
        batches = self._windows.sample(lengths.short, lengths.longest)
        regressed = self._clock.ration(itertools.islice(batches, _MOST_REGRESSED), _REGRESSING, "regressing the keys")
        sums = keys.add_up(((batch, keys.read_dense(batch, needed)) for batch in regressed), needed)
        self._clock.show("compiling the routed model")
        share = 1 - (1 - self._state.flops) / (1 - units.count_flops(needed))
        share = share if share >= _LEAST_SHARE else 0.0
        return Student(
            self._teacher, units, keys, lengths, needed, sums, itertools.islice(batches, _ROUTER_WINDOWS), share
        )

    def _train(self, student: Student, deadline: float) -> None:
        """The learning rate falls to nothing by the last step, or by the deadline if that comes first."""
        state, clock, steps, lengths = self._state, self._clock, self._options.steps, self._lengths
        windows = self._windows.mix(lengths.short, lengths.middle, lengths.short, lengths.longest, lengths.short)
        start, seconds = clock.elapsed, 0.0
        while student.steps != steps and clock.elapsed + seconds < deadline:
            began = clock.elapsed
            progress = (began - start) / (deadline - start)
            if steps and (steps - student.steps) * seconds <= deadline - began:
                progress = student.steps / steps
            loss = student.learn(self._tutor, itertools.islice(windows, _WINDOWS_PER_STEP), progress)
            seconds = clock.elapsed - began
            clock.show(f"distilling, step {student.steps}, loss {loss:.4f}", at_once=False)
            if clock.elapsed - state.elapsed > SECONDS_BETWEEN_SAVES:
                state.steps, state.matrices = student.steps, student.matrices
                self._save()

    def _is_enough(self, verdict: Verdict) -> bool:
        most = self._options.max_loss or float("inf")
        return verdict.lost_copies <= _MOST_LOST and verdict.divergence <= most

    def _train_until_it_copies(self) -> Student:
        """Speed is given up before copying is: by a unit for each round, and at last by as many as need no training."""
        state, clock = self._state, self._clock
        end = clock.total * (1 - _SCORING) - 3 * self._compile_seconds
        while True:
            self._save()
            began, needed = clock.elapsed, frozenset(state.needed)
            student = self._make_student(needed)
            regressed, before = student.matrices, self._judge(student.run)
            student.steps, student.matrices = state.steps, dict(state.matrices or regressed)
            least, reserve = 2 * (clock.elapsed - began), _RESERVE * (end - clock.elapsed)
            self._train(student, end - reserve * (reserve > least))
            verdict = self._judge(student.run) if student.steps else before
            if before.loss < verdict.loss:
                student.matrices, verdict = regressed, before
            if self._is_enough(verdict) or len(needed) == len(self._units.optional):
                return student
            clock.show("adding units, to copy and to keep within any loss")
            needed = self._search.extend(needed)
            if reserve <= least:
                state.needed = sorted(self._search.complete(needed, self._is_enough))
                return self._make_student(frozenset(state.needed))
            state.needed, state.steps, state.matrices = sorted(needed), 0, {}

    def _score(self, dense: Model, fitted: Model, data: Data, share: float) -> Iterator[PromptFigures]:
        lengths, output = self._lengths, self._teacher.objective.outputs[0]
        windows = Windows(self._teacher, data, lengths, self._options.seed)

        def draw(length: int) -> Iterator[Window]:
            count = min(windows.count(length), _MOST_SCORED)
            threes = ([windows.draw(length, copies) for copies in (False, True, False)] for _ in range(0, count, 3))
            part = share * length / (lengths.short + lengths.longest)
            return itertools.chain.from_iterable(self._clock.ration(threes, part, "scoring"))

        for length in sorted({lengths.short, lengths.longest}):
            yield compare(dense, fitted, draw(length), output, lengths.kept)

    def _finish(self, student: Student) -> FitResult:
        teacher, options, units, needed = self._teacher, self._options, self._units, frozenset(self._state.needed)
        self._clock.show("compiling the result")
        passes = student.get_passes()
        dense, fitted = (teacher.compile(each, "--decode") for each in ([], passes))
        texts = {"Held back": self._held} | ({self._second.source.name: self._second} if self._second else {})
        found = {name: list(self._score(dense, fitted, data, _SCORING / len(texts))) for name, data in texts.items()}
        prompts, flops = found["Held back"], units.count_flops(needed, student.share)

        warnings = [
            f"on held-back prompts of {each.tokens} tokens the model copies {each.copying[1]:.0%} of a string, and the "
            f"dense one {each.copying[0]:.0%}"
            for each in prompts
            if each.copying[0] - each.copying[1] > _MOST_LOST
        ]
        if options.flops and flops > options.flops + 1e-6:
            warnings.append(f"the model takes {flops:.1%} of the FLOPs, which is over the budget, so as to copy")
        if not student.steps and options.steps != 0:
            warnings.append("there was no time to train; give more --minutes")
        capacities = {str(unit): round(student.share, 3) for unit in units.get_skipped(needed)}
        loss, name = prompts[-1].divergence, teacher.objective.name
        result = FitResult(flops, loss, name, capacities, student.steps, warnings, self._summaries, prompts)

        self._clock.show(f"writing {self._target}")
        teacher.write(passes, self._target)
        if options.report:
            page = report.render(self._source.name, result, list(units.costs), self._lengths, found)
            with replacing(Path(options.report)) as partial:
                partial.write_text(page, encoding="utf-8")
        return result
