"""Which tokens a routed model's units take."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .data import Batch
from .objective import Logits, chunk
from .plan import Plan, get_selected
from .teacher import Teacher, Unit, call, spell_pass


@dataclass
class Usage:
    """Sums over batches."""

    plan: Plan
    tokens: int = 0
    taken: Counter[Unit] = field(default_factory=Counter)
    tied: Counter[Unit] = field(default_factory=Counter)
    """The tokens of batches in which a router gave all the same score."""
    entropies: list[Tensor] = field(default_factory=list)
    """Of each prediction, where that makes sense."""
    depths: list[Tensor] = field(default_factory=list)
    """The share of the routed units that were taken for it."""

    @property
    def shares(self) -> dict[Unit, float]:
        return {unit: self.taken[unit] / self.tokens for unit in self.plan.capacities}


class Observer:
    """Runs a routed model with its decisions exposed."""

    def __init__(self, teacher: Teacher, plan: Plan, passes: Sequence[str]) -> None:
        self._teacher, self._plan = teacher, plan
        exposed = [*passes, spell_pass("mod-expose", what="rows,scores")]
        self._model = teacher.load(teacher.build(exposed, "library", teacher.precision))

    def _get_routes(self, outputs: Mapping[str, Tensor]) -> dict[Unit, Tensor]:
        labels = {unit: self._plan.get_label(unit) for unit in self._plan.capacities}
        return {
            unit: get_selected(outputs[f"mod.rows.{label}"], outputs[f"mod.scores.{label}"].shape[1])
            for unit, label in labels.items()
        }

    def find_routes(self, batch: Batch) -> dict[Unit, Tensor]:
        """Which tokens each unit takes."""
        return self._get_routes(call(self._model, batch))

    def observe(self, batches: Iterable[Batch]) -> Usage:
        usage, objective = Usage(self._plan), self._teacher.objective
        for batch in batches:
            outputs = call(self._model, batch)
            routes = self._get_routes(outputs)
            depths = torch.stack(list(routes.values())).float().mean(0)
            real = objective.find_real_tokens(batch, depths.shape)
            usage.tokens += int(real.sum())
            for unit, selected in routes.items():
                scores = outputs[f"mod.scores.{self._plan.get_label(unit)}"][real]
                usage.taken[unit] += int(selected.sum())
                usage.tied[unit] += len(scores) * bool(scores.min() == scores.max())
            rows = objective.get_rows(outputs, batch)
            depths = depths[real] if self._teacher.predicts_tokens else depths.sum(1) / real.sum(1).clamp(min=1)
            if isinstance(objective, Logits) and objective.has_entropy and len(depths) == len(rows):
                usage.entropies += [torch.special.entr(part.softmax(1)).sum(1) for (part,) in chunk(rows)]
                usage.depths.append(depths)
        return usage


def find_collapses(usage: Usage, where: str) -> list[str]:
    """A warning for each router that has stopped choosing between tokens."""
    found = []
    for unit in usage.plan.active:
        capacity, share = usage.plan.capacities[unit], usage.shares[unit]
        # A few tokens always pass, and a small sample proves nothing.
        is_few = share < capacity / 4 and capacity * usage.tokens > 40
        is_many = 1 - share < (1 - capacity) / 4 and (1 - capacity) * usage.tokens > 40
        if usage.tied[unit] > usage.tokens / 2:
            found.append(f"the router of {unit} has collapsed: on {where}, it gives all tokens the same score")
        elif is_few or is_many:
            found.append(
                f"the router of {unit} has collapsed: on {where}, it takes {share:.0%} of the tokens, "
                f"and should take {capacity:.0%}"
            )
    return found
