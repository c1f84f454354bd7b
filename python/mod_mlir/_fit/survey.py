"""For each unit: a router, a cheap update, an order of its channels, and the damage of every way to shrink it."""

import torch
from torch import Tensor

from .._tools import Error
from .plan import Choice, Finding, Plan, Price, Prices, Survey
from .probe import Probe, Reading
from .pruning import Channels, list_widths, rank_channels
from .teacher import Teacher, Unit

# Above these, what a unit saves does not pay for its router's pass over the tokens.
_CAPACITIES = range(0, 901, 50)
_PENALTIES = (0.01, 0.1, 1, 10)
# Damages below this share of the mean are all alike to a router.
_FLOOR = 0.03
# The effects of so many neighbours add up before they are squared.
_RUN = 32
# Of the inputs' variances, in the cheap update's regression.
_RIDGE = 0.03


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


def _regress_update(reading: Reading, rank: int) -> tuple[Tensor, Tensor]:
    """Factors whose product best maps the inputs to the updates, in the directions that the gradients care for."""
    x, updates, gradients = reading
    gram, metric = x.T @ x, gradients.T @ gradients
    gram.diagonal().add_(_RIDGE * len(x) * x.var(0, correction=0) + 1e-4 * gram.diagonal().mean() + 1e-12)
    metric.diagonal().add_(0.1 * metric.diagonal().mean() + 1e-30)
    whitener, root = torch.linalg.cholesky(gram), torch.linalg.cholesky(metric / metric.diagonal().mean())
    whole = torch.linalg.solve_triangular(whitener, x.T @ updates, upper=False)
    weighed = whole @ root
    axes = torch.linalg.eigh(weighed @ weighed.T).eigenvectors[:, -rank:]
    size = len(x) ** 0.5
    return size * torch.linalg.solve_triangular(whitener.T, axes, upper=True), axes.T @ whole / size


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

    def judge(self, reading: Reading, cheap_rank: int) -> tuple[Finding, dict[float, Tensor], Tensor]:
        """A finding without choices, the tokens that skip at each capacity, and the effect of each doing so."""
        (x, updates, gradients), free, otherwise = reading, ~self._kept, None
        if cheap_rank:
            otherwise = _regress_update(Reading(*(each[~self._always] for each in reading)), cheap_rank)
            updates = updates - x @ otherwise[0] @ otherwise[1]
        effects = (gradients * updates).sum(1)
        damages = effects[free].square()
        targets = (damages + _FLOOR * damages.mean() + 1e-30).log()
        scores = torch.full(free.shape, torch.inf)
        router, spread, scores[free] = _regress(torch.rms_norm(x[free], x.shape[1:], eps=1e-6), targets)
        ranks, counts = self._rank(scores), self._lengths if self._select == "topk" else len(scores)
        skips = {each / 1000: free & (ranks >= counts * each // 1000) for each in _CAPACITIES} | {0: ~self._always}
        return Finding(router, spread, [], otherwise), skips, effects

    def _rank(self, scores: Tensor) -> Tensor:
        """From the highest score: within each sequence for top-k, and else among all tokens."""
        order = scores.argsort(descending=True, stable=True)
        if self._select != "topk":
            return order.argsort()
        return order[self._sequences[order].argsort(stable=True)].argsort() - self._starts

    def add_up(self, effects: Tensor) -> float:
        """Errors that neighbours share add up, but training removes much of them. So this is half way."""
        apart = effects.square().sum()
        together = torch.bincount(self._runs, effects).square().sum()
        return float(apart.sqrt() * together.sqrt()) / 2 / self._rows


class Surveyor:
    """`whole` has every router and every channel that a plan may have."""

    def __init__(self, probe: Probe, teacher: Teacher, whole: Plan) -> None:
        self._probe, self._whole, self._tokens = probe, whole, _Tokens(probe, teacher, whole.select)
        self._projections = teacher.read(whole.prune(teacher), "mod.pruned.*.output") if whole.widths else {}

    def _prune(self, unit: Unit) -> tuple[Channels | None, dict[int | None, float]]:
        """The sum of the squared effects at each width."""
        if unit not in self._whole.widths:
            return None, {None: 0}
        moments, count = self._probe.moments.pop(unit), self._whole.widths[unit]
        channels = rank_channels(moments, self._projections[f"mod.pruned.{unit}.output"].float(), count)
        damages = channels.measure_damages(moments.gradients)
        return channels, {width: float(damages[width]) for width in list_widths(count)}

    def examine(self, unit: Unit, price: Price) -> Finding:
        tokens, is_routed = self._tokens, unit in self._whole.capacities
        reading = self._probe.pop(unit)
        found, skips, effects = tokens.judge(reading, self._whole.cheap_rank)
        channels, narrowings = self._prune(unit)
        # Pruning's errors are taken to add up as skipping's do, and to fall on the tokens that still take the unit.
        scale = tokens.add_up(effects) / max(float(effects.square().sum()), 1e-30)
        weights = reading.gradients.square().sum(1)
        weights /= weights.sum().clamp(min=1e-30)
        for capacity, skipped in ((skips if is_routed else {}) | {1: torch.zeros_like(skips[0])}).items():
            taken, damage = 1 - float(skipped.float().mean()), tokens.add_up(effects * skipped)
            exposed = scale * float(weights[~skipped].sum())
            for width, squares in narrowings.items():
                kept = width / self._whole.widths[unit] if width else 1
                saving = price.save(taken, kept, has_keys=capacity > 0) - price.toll * (capacity < 1)
                found.choices.append(Choice(capacity, saving, damage, width, exposed * squares))
        return found._replace(channels=channels)

    def survey(self, prices: Prices) -> Survey:
        return {unit: self.examine(unit, price) for unit, price in prices.items()}
