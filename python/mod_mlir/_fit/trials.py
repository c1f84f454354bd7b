"""Corrects a language model's survey by trying plans out.

The probe takes damages to be small and to add up. In a language model neither holds: neighbouring MLPs stand in for
each other, so that skipping one is cheap and skipping both is not, and a sure prediction hides what it rests on.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch

from .data import Batch
from .plan import Frontier, Plan, Survey
from .teacher import TINY_CAPACITY, Teacher, Unit, call

BATCHES = 2
# A trial makes one unit's damage this much dearer or cheaper. Each factor has a round of all the units.
_FACTORS = (4, 1 / 3, 2, 1 / 2, 2)


def weigh(survey: Survey, weights: Mapping[Unit, float]) -> Survey:
    return {
        unit: found._replace(choices=[each._replace(damage=each.damage * weights[unit]) for each in found.choices])
        for unit, found in survey.items()
    }


class Trials:
    """One library serves every plan, with top-k standing in for thresholds."""

    def __init__(self, teacher: Teacher, survey: Survey, batches: Iterable[Batch]) -> None:
        whole = Plan(dict.fromkeys(survey, 1.0), "topk")
        routers = {whole.name_router(unit)[0]: found.router for unit, found in survey.items()}
        passes = [*whole.get_passes(teacher), teacher.store("routers", routers), "mod-add-controls"]
        self._model, self._objective, self._units = teacher.compile(passes), teacher.objective, sorted(survey)
        self._lessons = [(batch, teacher.teach(batch)) for batch in batches]

    def measure(self, plan: Plan) -> float:
        self._model.set_controls([plan.capacities.get(unit, 1) or TINY_CAPACITY for unit in self._units])
        losses = [
            self._objective.measure(self._objective.get_rows(call(self._model, batch), batch), dense)
            for batch, dense in self._lessons
        ]
        return float(torch.cat(losses).mean())

    def improve(self, survey: Survey, flops: float) -> Iterator[Survey]:
        """After each trial, the survey whose plan for `flops` has done best."""

        def make_plan(weights: Mapping[Unit, float]) -> Plan:
            return Frontier.of(weigh(survey, weights), "topk").meet(flops)

        def get_saving(unit: Unit) -> float:
            return sum(each.saving for each in survey[unit].choices if each.capacity == plan.capacities.get(unit))

        weights = dict.fromkeys(survey, 1.0)
        plan = make_plan(weights)
        least, tried = self.measure(plan), [plan]
        yield survey
        for factor in _FACTORS:
            for unit in sorted(survey, key=get_saving, reverse=factor > 1):
                other = weights | {unit: weights[unit] * factor}
                if (candidate := make_plan(other)) in tried:
                    continue
                tried.append(candidate)
                if (loss := self.measure(candidate)) < least:
                    weights, plan, least = other, candidate, loss
                yield weigh(survey, weights)
