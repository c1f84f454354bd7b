"""Training one plan, in every process at once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import team
from .clock import Clock
from .draft import Draft
from .job import SECONDS_BETWEEN_SAVES
from .lessons import Lesson
from .options import Options
from .plan import Plan, Prices, Style, Survey
from .student import Student
from .teacher import Teacher

# With fewer, training gives back too little of what a plan takes. All rounds share them.
LEAST_STEPS = 48
# The most of the time that goes to checkpoints, which hold what every repair needs.
_SAVING = 0.03
_FIRST_CALIBRATIONS, _LAST_CALIBRATIONS = 3, 8


@dataclass
class State:
    """What a checkpoint holds."""

    survey: Survey
    prices: Prices = field(default_factory=dict)
    style: Style = Style()  # noqa: RUF009
    lessons: int = 0
    """How many the first process has."""
    elapsed: float = 0
    round: int = 0
    allowed: float = 0
    """The damage that this round's plan may have; under --speed-up, its cost."""
    progress: float = 0
    """Through this round's training."""
    student: dict[str, Any] | None = None
    last: dict[str, Any] | None = None
    """The student of the round before."""
    best: tuple[float, float, dict[str, Any]] | None = None
    """The cost, allowed damage and student of the cheapest round that kept within the budget."""
    tried: list[tuple[float, float]] = field(default_factory=list)
    """The cost and the quality of each round."""


class Trainer:
    def __init__(self, teacher: Teacher, lessons: Sequence[Lesson], options: Options, clock: Clock) -> None:
        self._teacher, self._lessons, self._options, self._clock = teacher, lessons, options, clock
        self._batches = [each.batch for each in lessons if each.is_native]
        self.has_overrun = False

    def enrol(self, survey: Survey, plan: Plan) -> Student:
        self._clock.show("compiling the smaller model")
        return Student(Draft(self._teacher, survey, plan, self._batches), self._options.rank, self._options.seed)

    def _begin(self, state: State, plan: Plan) -> Student:
        student = self.enrol(state.survey, plan)
        if state.student:
            student.load_state(state.student)
        elif state.last:
            student.inherit(state.last)
        student.calibrate(itertools.cycle(self._batches), _FIRST_CALIBRATIONS)
        return student

    def _step(self, student: Student, progress: float) -> float:
        return student.learn(self._lessons[(student.inherited + student.steps) % len(self._lessons)], progress)

    def assist(self, state: State, plan: Plan) -> None:
        """What the other processes do while the first is in `train`."""
        student = self._begin(state, plan)
        while (progress := team.share(None)) is not None:
            self._step(student, progress)

    def train(self, state: State, plan: Plan, deadline: float, rounds: int, save: Callable[[], None]) -> Student:
        """The learning rate falls to nothing by the last step, or by the deadline if that comes first."""
        clock, given = self._clock, self._options.steps
        steps = None if given is None else -(-given // rounds)
        least = LEAST_STEPS // rounds if steps is None else min(LEAST_STEPS // rounds, steps)
        began = clock.elapsed
        save()
        interval = max(SECONDS_BETWEEN_SAVES, (clock.elapsed - began) / _SAVING)
        team.share((state, plan))
        student = self._begin(state, plan)
        start, first, seconds, loss = clock.elapsed, state.progress, 0.0, None
        while student.steps != steps and (student.steps < least or clock.elapsed + seconds < deadline):
            began = clock.elapsed
            by_time = first + (1 - first) * (began - start) / (deadline - start) if deadline > start else 1
            by_steps = student.steps / steps if steps else 0
            has_time = steps is not None and (steps - student.steps) * seconds <= deadline - began
            state.progress = by_steps if has_time else min(max(by_time, by_steps), student.steps / least)
            if began > deadline and not self.has_overrun:
                self.has_overrun = True
                clock.tell("--minutes is too short to train in, so the fit will take longer")
            newest = self._step(student, team.share(state.progress))
            loss, seconds = newest if loss is None else 0.9 * loss + 0.1 * newest, clock.elapsed - began
            clock.show(f"distilling, step {student.inherited + student.steps}, loss {loss:.4f}", at_once=False)
            if clock.elapsed - state.elapsed > interval:
                state.student = student.get_state()
                save()
        team.share(None)
        student.calibrate(itertools.cycle(self._batches), _LAST_CALIBRATIONS)
        student.release()
        state.student = student.get_state()
        save()
        return student
