"""The plan that does the least damage for its cost."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from .plan import Choice, Plan, Prices, Style, Survey
from .teacher import Unit

# Savings are rounded down to multiples of 1 / _STEPS.
_STEPS = 20000
_LEAST_CAPACITY = 0.05


class Frontier:
    """The least damage for every saving, as a knapsack: damages are taken to add up."""

    def __init__(self, choices: Mapping[Unit, Iterable[Choice]]) -> None:
        self._choices = {unit: self._drop_worse(ways) for unit, ways in choices.items()}
        self._damages = np.full(_STEPS + 1, np.inf)
        self._damages[0] = 0
        self._picks: dict[Unit, np.ndarray] = {}
        for unit, ways in self._choices.items():
            table = np.full((len(ways) + 1, _STEPS + 1), np.inf)
            table[-1] = self._damages
            for row, way in zip(table, ways, strict=False):
                steps = self._count_steps(way)
                row[steps:] = self._damages[:-steps] + way.damage
            self._picks[unit], self._damages = table.argmin(0), table.min(0)
        self.least_cost = 1 - int(np.flatnonzero(np.isfinite(self._damages))[-1]) / _STEPS

    @staticmethod
    def _count_steps(way: Choice) -> int:
        return min(int(way.saving * _STEPS), _STEPS)

    def _drop_worse(self, ways: Iterable[Choice]) -> list[Choice]:
        kept: list[Choice] = []
        for way in sorted(ways, key=lambda way: -way.saving):
            if self._count_steps(way) > 0 and (not kept or way.damage < kept[-1].damage):
                kept.append(way)
        return kept

    def meet(self, cost: float) -> dict[Unit, Choice]:
        """The least damage that leaves at most `cost`, or as little more as can be."""
        least = max(int(np.ceil((1 - max(cost, self.least_cost)) * _STEPS - 1e-6)), 0)
        return self._trace(least + int(self._damages[least:].argmin()))

    def allow(self, damage: float) -> dict[Unit, Choice]:
        """The most saving within `damage`."""
        return self._trace(int(np.flatnonzero(self._damages <= damage)[-1]))

    def _trace(self, steps: int) -> dict[Unit, Choice]:
        chosen = {}
        for unit, ways in reversed(list(self._choices.items())):
            if (pick := self._picks[unit][steps]) < len(ways):
                chosen[unit] = ways[pick]
                steps -= self._count_steps(ways[pick])
        return dict(sorted(chosen.items()))


class Planner:
    def __init__(self, survey: Survey, prices: Prices, style: Style, select: str) -> None:
        self._survey, self._prices, self._style, self._select = survey, prices, style, select
        self._channels = {unit: len(found.channels.order) for unit, found in survey.items() if found.channels}
        self._cheap_rank = max((len(found.otherwise[1]) for found in survey.values() if found.otherwise), default=0)

        def weigh(way: Choice) -> Choice:
            return way._replace(damage=way.damage + style.balance * way.pruning_damage)

        self.frontier = Frontier({unit: map(weigh, found.choices) for unit, found in survey.items()})

    def get_cost(self, plan: Plan) -> float:
        return plan.get_cost(self._prices, self._channels)

    def get_damage(self, cost: float) -> float:
        """What `allow` needs to give the plan that meets `cost`."""
        return (1 + 1e-9) * sum(way.damage for way in self._choose(cost).values())

    def allow(self, damage: float) -> Plan:
        return self._make(self.frontier.allow(damage))

    def meet(self, cost: float) -> Plan:
        return self._make(self._choose(cost))

    def _choose(self, cost: float) -> dict[Unit, Choice]:
        """A style changes what a plan costs, so the knapsack is asked for ever less until the plan fits."""
        if self._style.only or self._style.keys == "routed":
            for asked in np.arange(min(cost + 0.2, 1), self.frontier.least_cost, -0.002):
                if self.get_cost(self._make(chosen := self.frontier.meet(asked))) <= cost:
                    return chosen
            cost = 0
        return self.frontier.meet(cost)

    def _make(self, chosen: Mapping[Unit, Choice]) -> Plan:
        if not chosen:
            return Plan({})
        capacities = {unit: way.capacity for unit, way in chosen.items() if way.capacity < 1}
        widths = self._channels | {unit: way.width for unit, way in chosen.items() if way.width}
        plan = Plan(capacities, self._select, widths, self._cheap_rank, self._style)
        if plan.is_nested and capacities:
            return replace(plan, capacities=self._nest(capacities), cheap_rank=0)
        if self._style.only:
            least = self._style.exempt + _LEAST_CAPACITY * (1 - self._style.exempt)
            return replace(plan, capacities={unit: max(each, least) for unit, each in capacities.items()})
        return plan

    def _nest(self, capacities: Mapping[Unit, float]) -> dict[Unit, float]:
        """The same capacities, from the greatest down. The last block, whose rows are hardly read, adds none."""
        units = [unit for unit in self._survey if unit.block < max(self._survey).block] or list(self._survey)
        falling = sorted((max(capacities.get(unit, 1), _LEAST_CAPACITY) for unit in units), reverse=True)
        falling += falling[-1:] * (len(self._survey) - len(units))
        return {unit: each for unit, each in zip(self._survey, falling, strict=True) if each < 1}
