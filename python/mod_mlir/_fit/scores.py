"""How a routed model does on some data, beside the dense one."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._model import Model
from .data import Batch
from .objective import Logits, Objective, chunk
from .plan import Plan, count_flops, get_selected
from .teacher import Saving, Teacher, Unit, call, spell_pass


@dataclass
class Candidate:
    plan: Plan
    model: Model

    @classmethod
    def compile(cls, teacher: Teacher, plan: Plan, passes: Sequence[str]) -> "Candidate":
        return cls(plan, teacher.compile([*passes, spell_pass("mod-expose", what="rows,scores")]))

    def get_routes(self, outputs: Mapping[str, Tensor]) -> dict[Unit, Tensor]:
        """Which tokens each unit took."""
        labels = {unit: self.plan.get_label(unit) for unit in self.plan.capacities}
        return {
            unit: get_selected(outputs[f"mod.rows.{label}"], outputs[f"mod.scores.{label}"].shape[1])
            for unit, label in labels.items()
        }


@dataclass
class Score:
    """Sums over batches."""

    plan: Plan
    tokens: int = 0
    seconds: float = 0
    dense_seconds: float = 0
    taken: Counter[Unit] = field(default_factory=Counter)
    tied: Counter[Unit] = field(default_factory=Counter)
    """The tokens of batches in which a router gave all the same score."""
    losses: list[Tensor] = field(default_factory=list)
    """This and the others have an element for each of the objective's rows, where they make sense."""
    agreements: list[Tensor] = field(default_factory=list)
    entropies: list[Tensor] = field(default_factory=list)
    depths: list[Tensor] = field(default_factory=list)
    """The share of the routed units that were taken."""
    surprises: list[Tensor] = field(default_factory=list)
    """Minus the log probability of the next token."""
    dense_surprises: list[Tensor] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return float(torch.cat(self.losses).mean())

    @property
    def shares(self) -> dict[Unit, float]:
        return {unit: self.taken[unit] / self.tokens for unit in self.plan.capacities}

    def get_flops(self, savings: Mapping[Unit, Saving]) -> float:
        return count_flops(savings, self.plan, self.shares)

    def get_perplexities(self) -> tuple[float, float] | None:
        """The dense model's, and the routed one's."""
        if not self.surprises:
            return None
        return float(torch.cat(self.dense_surprises).mean().exp()), float(torch.cat(self.surprises).mean().exp())


def _time(model: Model, batch: Batch) -> tuple[dict[str, Tensor], float]:
    start = time.perf_counter()
    return call(model, batch), time.perf_counter() - start


def _find_surprises(teacher: Teacher, rows: Tensor, batch: Batch) -> list[Tensor]:
    """Empty unless the model predicts its own input."""
    ids = [each for name, each in batch.items() if teacher.roles[name] == "tokens"]
    if not teacher.generates or len(ids) != 1 or ids[0].numel() != len(rows) or ids[0].max() >= rows.shape[1]:
        return []
    sums = torch.cat([part.logsumexp(1) for (part,) in chunk(rows)])
    surprises = sums - rows.gather(1, ids[0].roll(-1, 1).reshape(-1, 1).long())[:, 0]
    return [surprises.view(ids[0].shape)[:, :-1].flatten()]


def _add_routes(
    score: Score, candidate: Candidate, objective: Objective, outputs: Mapping[str, Tensor], batch: Batch
) -> tuple[Tensor, Tensor]:
    """Returns the depth of each real token, and of each sequence."""
    routes = candidate.get_routes(outputs)
    depths = torch.stack(list(routes.values())).float().mean(0)
    real = objective.find_real_tokens(batch, depths.shape)
    score.tokens += int(real.sum())
    for unit, selected in routes.items():
        scores = outputs[f"mod.scores.{candidate.plan.get_label(unit)}"][real]
        score.taken[unit] += int(selected.sum())
        score.tied[unit] += len(scores) * bool(scores.min() == scores.max())
    return depths[real], depths.sum(1) / real.sum(1).clamp(min=1)


def evaluate(teacher: Teacher, candidates: Sequence[Candidate], batches: Iterable[Batch]) -> list[Score]:
    """The models take turns on each batch, so that their times compare."""
    objective, scores = teacher.objective, [Score(each.plan) for each in candidates]
    for number, batch in enumerate(batches):
        if not number:  # A first run maps the weights.
            for model in (teacher.dense, *(each.model for each in candidates)):
                model(**{name: each if teacher.inputs[0].shape[0] > 0 else each[:1] for name, each in batch.items()})
        outputs, dense_seconds = _time(teacher.dense, batch)
        dense = objective.get_rows(outputs, batch)
        dense_surprises = _find_surprises(teacher, dense, batch)
        for candidate, score in zip(candidates, scores, strict=True):
            outputs, seconds = _time(candidate.model, batch)
            rows = objective.get_rows(outputs, batch)
            score.seconds += seconds
            score.dense_seconds += dense_seconds
            score.losses.append(objective.measure(rows, dense))
            score.surprises += _find_surprises(teacher, rows, batch)
            score.dense_surprises += dense_surprises
            depths = _add_routes(score, candidate, objective, outputs, batch)[not teacher.predicts_tokens]
            if isinstance(objective, Logits):
                score.agreements.append(rows.argmax(1) == dense.argmax(1))
            if isinstance(objective, Logits) and len(depths) == len(rows):
                score.entropies += [torch.special.entr(part.softmax(1)).sum(1) for (part,) in chunk(rows)]
                score.depths.append(depths)
    return scores


def find_collapses(score: Score, where: str) -> list[str]:
    """A warning for each router that has stopped choosing between tokens."""
    found = []
    for unit in score.plan.active:
        capacity, share = score.plan.capacities[unit], score.shares[unit]
        # A few tokens always pass, and a small sample proves nothing.
        is_few = share < capacity / 4 and capacity * score.tokens > 40
        is_many = 1 - share < (1 - capacity) / 4 and (1 - capacity) * score.tokens > 40
        if score.tied[unit] > score.tokens / 2:
            found.append(f"the router of {unit} has collapsed: on {where}, it gives all tokens the same score")
        elif is_few or is_many:
            found.append(
                f"the router of {unit} has collapsed: on {where}, it takes {share:.0%} of the tokens, "
                f"and should take {capacity:.0%}"
            )
    return found
