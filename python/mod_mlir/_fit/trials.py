"""Settles what the survey cannot foresee, by running drafts of equal cost."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from .draft import Draft
from .lessons import Lesson, Runner
from .plan import Plan, Prices, Style, Survey
from .planner import Planner
from .student import Student
from .teacher import QUICK_PRECISION, Teacher, call

_TRIED_BATCHES, _CALIBRATIONS = 12, 6
_BALANCE_STEP, _MOST_BALANCE_STEPS = 3, 2
# A change must lower the loss to this share. Prices know nothing of what a style costs in time.
_WORTHWHILE = 0.93


class Trials:
    def __init__(self, teacher: Teacher, survey: Survey, prices: Prices, select: str, lessons: Sequence[Lesson]):
        self._teacher, self._survey, self._prices, self._select = teacher, survey, prices, select
        self._lessons = lessons[:_TRIED_BATCHES]
        self._batches = [each.batch for each in reversed(lessons) if each.is_native]

    def prepare(self, plan: Plan) -> Runner:
        draft = Draft(self._teacher, self._survey, plan, self._batches)
        if not plan.capacities:
            return partial(call, self._teacher.load(self._teacher.build(draft.pruning, "library", QUICK_PRECISION)))
        student = Student(draft, rank=0, seed=0)
        student.calibrate(itertools.cycle(self._batches), _CALIBRATIONS)
        run: Runner = torch.no_grad()(student.run)
        return run

    def _measure(self, plan: Plan) -> float:
        run, objective = self.prepare(plan), self._teacher.objective
        rows = ((objective.get_rows(run(each.batch), each.batch), each.rows) for each in self._lessons)
        return float(torch.cat([objective.measure_softly(*pair) for pair in rows]).mean())

    def _find_types(self) -> tuple[str, float]:
        """The input that tells a pair's texts apart, and the share of the first one's tokens."""
        teacher = self._teacher
        for name in (name for name, role in teacher.roles.items() if role == "token_types"):
            types = (b[name][teacher.objective.find_real_tokens(b, b[name].shape)] for b in self._batches[:32])
            if (exempt := float((torch.cat(list(types)) != 1).float().mean())) < 0.5:
                return name, round(exempt, 3)
        return "", 0

    def improve(self, cost: float, may_nest: bool, may_add_weights: bool) -> Iterator[Style]:
        """After each trial, the style that has done best at that cost."""
        best, least = Style(), torch.inf
        tried: list[Plan] = []

        def is_better(style: Style) -> bool:
            nonlocal best, least
            planner = Planner(self._survey, self._prices, style, self._select)
            plan = planner.meet(cost)
            is_new = all(
                (plan.capacities, plan.widths, style[1:]) != (p.capacities, p.widths, p.style[1:]) for p in tried
            )
            is_moot = style[1:] != best[1:] and not any(unit.kind != "mlp" or style.only for unit in plan.active)
            if not is_new or is_moot or (tried and planner.get_cost(plan) > cost + 0.02):
                return False
            tried.append(plan)
            if (loss := self._measure(plan)) < _WORTHWHILE * least:
                best, least = style, loss
            return best is style

        is_better(best)
        for factor in (1 / _BALANCE_STEP, _BALANCE_STEP):
            for _ in range(_MOST_BALANCE_STEPS if best.balance == 1 else 0):
                goes_on = is_better(best._replace(balance=best.balance * factor))
                yield best
                if not goes_on:
                    break
        only, exempt = self._find_types()
        changes = [{"keys": "routed"}] * may_nest + [{"keys": "separate"}] * may_add_weights
        for change in changes + [{"only": only, "exempt": exempt}] * bool(only):
            is_better(best._replace(**change))
            yield best
