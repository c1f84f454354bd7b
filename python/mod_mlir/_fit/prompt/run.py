"""The stages of a fit for prompts, in the time that it has."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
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
from .router import Router
from .search import Search
from .student import Student
from .windows import Lengths, Window, Windows

# Shares of the time.
_SURVEYING, _SWAPPING, _REGRESSING, _RESUMING, _WIDENING, _SCORING = 0.09, 0.05, 0.22, 0.02, 0.05, 0.06
# The share of a string's tokens that a model may fail to copy beyond the dense one. The search may lose more, since
# a longer regression, training and the router win that back.
_MOST_LOST, _MOST_LOST_UNTRAINED = 0.03, 0.15
_MOST_REGRESSED, _ERROR_WINDOWS, _ROUTER_WINDOWS, _MOST_SCORED, _WINDOWS_PER_STEP = 600, 4, 10, 96, 2
# The share of a prompt that a plan leaves room to route, and then those that the router may be widened to.
_SHARE, _WIDER_SHARES = 0.08, (0.12, 0.18, 0.3, 0.5, 1.0)


@dataclass
class _State:
    """What a checkpoint holds."""

    needed: list[Unit]
    flops: float
    """The budget."""
    elapsed: float = 0
    steps: int = 0
    matrices: dict[str, Tensor] = field(default_factory=dict)


def _leave_room(flops: float) -> float:
    """What whole units may take of that budget."""
    return 1 - (1 - flops) / (1 - _SHARE)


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
        windows = Windows(teacher, judged, lengths, options.seed)
        kinds = [(lengths.short, False)] * 4 + [(lengths.short, True), (lengths.longest, True)] * 7
        self._judge = Judge(self._tutor, itertools.starmap(windows.draw, [*kinds, (lengths.longest, False)]))

        if saved := self._checkpoint.load():
            self._state = _State(**saved)
            clock.add(self._state.elapsed - clock.elapsed)
            clock.show(f"resuming from {self._checkpoint.path}")
        else:
            self._state = self._plan()
            self._save()
        student = self._make_student()
        self._widen(student, self._train(student))
        return self._finish(student)

    def _plan(self) -> _State:
        clock, most = self._clock, self._options.max_loss
        search = Search(self._teacher, self._tutor, self._units, self._keys, self._windows, self._lengths)
        flops = self._options.flops or 0
        needed = search.meet(_leave_room(flops))
        needed = search.complete(needed, lambda verdict: verdict.divergence <= most) if most else needed
        flops = flops or self._units.count_flops(needed, _SHARE)
        deque(clock.ration(search.survey(needed), _SURVEYING, "measuring the units"), maxlen=0)
        needed = deque(clock.ration(search.improve(needed, _leave_room(flops)), _SWAPPING, "trying plans"), maxlen=1)[0]
        clock.show("finding the units that copying needs")
        search.sharpen(self._judge, needed)
        needed = search.complete(needed, lambda verdict: verdict.lost_copies <= _MOST_LOST_UNTRAINED)
        return _State(sorted(needed), flops)

    def _save(self) -> None:
        self._state.elapsed = self._clock.elapsed
        self._checkpoint.save(vars(self._state))

    def _make_router(self, needed: Needed) -> Router:
        """It gets what the units leave of the budget, or the usual share if copying has broken that already."""
        windows, length = self._windows, self._lengths.middle
        scrambled, marks = zip(*(windows.scramble(length) for _ in range(_ROUTER_WINDOWS)), strict=True)
        texts = (windows.draw(length).batch for _ in range(_ROUTER_WINDOWS))
        stream, text = self._keys.read_stream([scrambled, texts], needed)
        share = self._units.find_share(needed, self._state.flops)
        return Router(stream, torch.cat([each[1:] for each in marks]), text, share if share >= 0 else _SHARE)

    def _make_student(self) -> Student:
        state, keys, units, lengths = self._state, self._keys, self._units, self._lengths
        needed, batches = frozenset(state.needed), self._windows.sample(lengths.short, lengths.longest)
        time = _RESUMING if state.matrices else _REGRESSING
        regressed = self._clock.ration(itertools.islice(batches, _MOST_REGRESSED), time, "regressing the keys")
        sums = keys.add_up(((batch, keys.read_dense(batch, needed)) for batch in regressed), needed)
        self._clock.show("compiling the routed model")
        matrices = state.matrices or keys.regress(sums)
        errors = keys.measure_errors(itertools.islice(batches, _ERROR_WINDOWS), needed, matrices)
        router = self._make_router(needed)
        student = Student(self._teacher, keys, lengths, units.get_skipped(needed), sums, matrices, errors, router)
        student.steps = state.steps
        return student

    def _train(self, student: Student) -> Verdict:
        """The learning rate falls to nothing by the last step, or by the deadline if that comes first."""
        state, clock, steps, lengths = self._state, self._clock, self._options.steps, self._lengths
        deadline = clock.total * (1 - _WIDENING - _SCORING) - 3 * self._compile_seconds
        windows = self._windows.mix(lengths.short, lengths.middle, lengths.short, lengths.longest, lengths.short)
        first, before = student.matrices, self._judge(student.run)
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
        verdict = self._judge(student.run) if seconds else before
        if before.loss < verdict.loss:
            student.matrices, verdict = first, before
        return verdict

    def _widen(self, student: Student, verdict: Verdict) -> None:
        """Speed is given up before copying is. The router takes more tokens, since a unit more would void the keys."""
        most = self._options.max_loss or float("inf")
        for share in (each for each in _WIDER_SHARES if each > student.router.share):
            if verdict.lost_copies <= _MOST_LOST and verdict.divergence <= most:
                return
            self._clock.show(f"routing {share:.0%} of a prompt, as it copies {verdict.lost_copies:.1%} less")
            student.router.share = share
            verdict = self._judge(student.run)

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
        prompts, flops = found["Held back"], units.count_flops(needed, student.router.share)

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
        capacities = {str(unit): round(student.router.share, 3) for unit in units.get_skipped(needed)}
        loss, name = prompts[-1].divergence, teacher.objective.name
        result = FitResult(flops, loss, name, capacities, student.steps, warnings, self._summaries, prompts)

        self._clock.show(f"writing {self._target}")
        teacher.write(passes, self._target)
        if options.report:
            page = report.render(self._source.name, result, list(units.costs), self._lengths, found)
            with replacing(Path(options.report)) as partial:
                partial.write_text(page, encoding="utf-8")
        return result
