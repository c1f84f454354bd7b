"""A router for each unit, and the damage that it does at each capacity."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._tools import Error
from .plan import Choice, Finding, Survey
from .probe import Probe, Reading
from .teacher import Saving, Teacher, Unit

# Above these, what a unit saves does not pay for its router's pass over the tokens.
_CAPACITIES = range(25, 901, 25)
_PENALTIES = (0.01, 0.1, 1, 10)
# Damages below this share of the mean are all alike to a router.
_FLOOR = 0.03
# The effects of so many neighbours add up before they are squared.
_RUN = 32


def _regress(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ridge regression: the weight, the inputs' deviations, and each row's score by a fit that left the row out."""
    count, spread = len(inputs), inputs.std(0, correction=0) + 1e-3
    x, y = (inputs - inputs.mean(0)) / spread, targets - targets.mean()
    variances, axes = torch.linalg.eigh(x.T @ x)
    x = x @ axes
    gains = 1 / (variances.clamp(min=0)[:, None] + count * torch.tensor(_PENALTIES))
    weights, leverages = gains * (y @ x)[:, None], x.square() @ gains
    scores = (x @ weights - leverages * y[:, None]) / (1 - leverages)
    best = (scores - y[:, None]).square().sum(0).argmin()
    size = (x @ weights[:, best]).std(correction=0).clamp(min=1e-12)
    return axes @ weights[:, best] / spread / size, spread, scores[:, best]


class _Tokens:
    """Replays routing on the tokens that were probed."""

    def __init__(self, probe: Probe, teacher: Teacher, select: str) -> None:
        counts = torch.tensor(probe.lengths)
        self._sequences = torch.repeat_interleave(counts)
        self._starts = (counts.cumsum(0) - counts)[self._sequences]
        positions, self._lengths = torch.arange(len(self._starts)) - self._starts, counts[self._sequences]
        self._runs = (positions % _RUN == 0).cumsum(0) - 1
        self._rows, self._select = probe.rows, select
        self._always = (positions == 0) & teacher.is_causal
        self._kept = (positions == 0) | ((positions == self._lengths - 1) & teacher.pools_last)
        if self._kept.all():
            raise Error("the samples are too short to route: every token of them is a first or a last one")

    def judge(self, reading: Reading, saving: Saving) -> Finding:
        free = ~self._kept
        damages = reading.effects[free].square()
        targets = (damages + _FLOOR * damages.mean() + 1e-30).log()
        scores = torch.full(free.shape, torch.inf)
        router, spread, scores[free] = _regress(reading.inputs[free].float(), targets)
        ranks = self._rank(scores)

        def make_choice(capacity: float, skipped: Tensor, most: float) -> Choice:
            return Choice(capacity, most * skipped.float().mean().item(), self._add_up(reading.effects * skipped))

        choices = [make_choice(0, ~self._always, saving.off)]
        for thousandths in _CAPACITIES:
            among = self._lengths if self._select == "topk" else torch.tensor(len(ranks))
            skipped = free & (ranks >= thousandths * among // 1000)
            choices.append(make_choice(thousandths / 1000, skipped, saving.skipped))
        return Finding(router, spread, choices)

    def _rank(self, scores: Tensor) -> Tensor:
        """From the highest score: within each sequence for top-k, and else among all tokens."""
        order = scores.argsort(descending=True, stable=True)
        if self._select != "topk":
            return order.argsort()
        return order[self._sequences[order].argsort(stable=True)].argsort() - self._starts

    def _add_up(self, effects: Tensor) -> float:
        """Errors that neighbours share add up, but training removes much of them. So this is half way."""
        apart = effects.square().sum()
        together = torch.bincount(self._runs, effects).square().sum()
        return float(apart.sqrt() * together.sqrt()) / 2 / self._rows


def make_survey(probe: Probe, teacher: Teacher, savings: Mapping[Unit, Saving], select: str) -> Survey:
    tokens, survey = _Tokens(probe, teacher, select), {}
    for unit, reading in probe.collect():
        if not reading.effects.isfinite().all():
            raise Error(f"the dense model gives a NaN or an infinity on this data, from unit {unit} on")
        survey[unit] = tokens.judge(reading, savings[unit])
    return survey
