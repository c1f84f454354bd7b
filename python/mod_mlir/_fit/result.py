"""What a fit achieved."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .share import Share


class PromptFigures(NamedTuple):
    """For prompts of one length. Each pair is the dense model's figure, and then the fitted one's."""

    tokens: int
    prompts: int
    """How many the perplexity rests on."""
    seconds: tuple[float, float]
    """The median time to the first token."""
    perplexities: tuple[float, float]
    """Of the tokens that follow."""
    error: float
    """The standard error of their ratio."""
    copying: tuple[float, float]
    """The share of the tokens of random strings, from the prompt's first half, that the model repeats."""
    divergence: float

    def describe(self) -> dict[str, str]:
        def show(pair: tuple[float, float], form: str) -> str:
            return " → ".join(format(each, form) for each in pair)

        (dense, fitted), rise = self.seconds, self.perplexities[1] / self.perplexities[0] - 1
        return {
            "First token": f"{show((1e3 * dense, 1e3 * fitted), '.0f')} ms, {dense / fitted:.2f}x as soon",
            "Perplexity": f"{show(self.perplexities, '.2f')}, {rise:+.1%} ± {self.error:.1%}",
            "Copying": show(self.copying, ".1%"),
        }


class Figures(NamedTuple):
    """Of one model at one precision, on held-back data, beside the dense model at its own."""

    quality: Share
    speed_ups: tuple[float, float, float]
    """The least, the median and the greatest of several turns."""


@dataclass(frozen=True)
class FitResult:
    """Its figures are measured on data that was held back from the fit."""

    flops: float
    """The share of the blocks' dense FLOPs that is left."""
    loss: float
    loss_name: str
    """The KL divergence from the dense model in nats, or 1 - cosine."""
    capacities: dict[str, float]
    """By unit, such as "3.mlp". 0 is a unit that is switched off, and one that is not listed is dense."""
    steps: int
    warnings: list[str]
    data: list[str]
    """For each file of data, what was read from it and what was dropped."""
    prompts: list[PromptFigures] = field(default_factory=list)
    """Under route="prompt", on held-back text."""
    widths: dict[str, int] = field(default_factory=dict)
    """The heads or columns that are left, by pruned unit."""
    quality: Share | None = None
    """The share of the dense model's answers that it keeps, at the precision that will ship."""
    speed_up: float | None = None
    """Over the dense model at that precision."""
    verdict: str = ""
