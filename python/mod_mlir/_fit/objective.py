"""How far a model's output is from the dense model's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._description import Roles, list_real_tokens
from .._tools import Error
from .data import Batch
from .share import Share

# Rows of a vocabulary's width are taken a few at a time, so that their temporaries stay in the cache.
_CHUNK_ELEMENTS = 1 << 18
# Of a vocabulary, a lesson keeps so many of the likeliest tokens, and draws as many from the others.
_LIKELIEST, _MOST_LOG_RATIO = 96, 6
_NEIGHBOURS, _MOST_EMBEDDINGS = 10, 2000
# A pair's similarity errs far less than an embedding does.
_SIMILARITY_WEIGHT = 30
# The answers of so many tokens in a row may err together.
_RUN = 128


def chunk(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _CHUNK_ELEMENTS // tensors[0].shape[1])
    return zip(*(each.split(rows) for each in tensors), strict=True)


def count_equal(answers: Tensor, dense: Tensor) -> Share:
    return Share(float((answers == dense).double().mean()), len(dense), len(dense))


def _average(parts: Tensor, count: int, most_weight: float) -> Share:
    """The mean of `parts`, which are independent shares."""
    mean, variance = float(parts.mean()), float(parts.var()) / len(parts) if len(parts) > 1 else 0
    return Share(mean, count, min(mean * (1 - mean) / variance, most_weight) if variance else most_weight)


class Objective(ABC):
    """Compares rows: one for each prediction, or for each embedding."""

    name: str
    """Of what `measure` gives."""
    answer: str
    """What a user wants to stay the same, and next who has one."""
    answerers = "samples"
    safe_quality: float
    """The default budget."""

    def __init__(self, outputs: list[str], roles: Roles) -> None:
        self.outputs, self._roles = outputs, roles

    def find_real_tokens(self, batch: Batch, shape: torch.Size) -> Tensor:
        """Which places on the first two axes of `shape` are not padding."""
        fitting = (real for real in list_real_tokens(self._roles, batch) if real.shape == shape[:2])
        return next(fitting, torch.ones(shape[:2], dtype=torch.bool))

    def get_rows(self, outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
        parts = [self._get_rows(outputs[name].float(), batch) for name in self.outputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        """Each row's loss."""
        return torch.cat([self._measure(*pair) for pair in chunk(rows, dense)])

    def measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        """Each row's training loss."""
        return self._measure(rows, dense)

    def differentiate(self, rows: Tensor, dense: Tensor) -> tuple[float, Tensor]:
        """The mean training loss, and its gradient."""
        total, gradient = 0.0, torch.empty_like(rows)
        for part, target, place in chunk(rows.detach(), dense, gradient):
            loss = self.measure_softly(part.requires_grad_(), target).sum() / len(rows)
            place.copy_(torch.autograd.grad(loss, part)[0])
            total += loss.item()
        return total, gradient

    def summarize(self, dense: Tensor) -> Tensor:
        """What serves for the dense rows in a loss, and is small enough to keep."""
        return dense

    @abstractmethod
    def get_answers(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def compare(self, answers: Tensor, dense: Tensor) -> Share:
        """Of the answers of all batches."""

    def draw(self, dense: Tensor, generator: torch.Generator) -> Tensor:
        """Random rows v, such that a small change d to a row costs the mean of (v . d)^2 / 2 in training loss."""
        drawn = torch.empty_like(dense)
        for part, place in chunk(dense.detach(), drawn):
            place.copy_(self._shape_noise(part, torch.randn(part.shape, generator=generator)))
        return drawn

    @abstractmethod
    def _get_rows(self, output: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor: ...

    @abstractmethod
    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor: ...


class Logits(Objective):
    """A single logit counts as two classes."""

    name, answer, safe_quality = "KL divergence", "label", 0.98
    has_entropy = True

    def __init__(self, outputs: list[str], roles: Roles, temperature: float, picks_token: bool) -> None:
        super().__init__(outputs, roles)
        self._temperature, self._picks_token = temperature, picks_token

    def get_answers(self, rows: Tensor) -> Tensor:
        return rows.argmax(1)

    def compare(self, answers: Tensor, dense: Tensor) -> Share:
        return count_equal(answers, dense)

    def _get_rows(self, output: Tensor, batch: Batch) -> Tensor:
        if self._picks_token:  # Such as the start of an answer.
            return output.masked_fill(~self.find_real_tokens(batch, output.shape), -1e4)
        if output.ndim == 1 or output.shape[-1] == 1:
            output = output[:, None] if output.ndim == 1 else output
            output = torch.cat([output, torch.zeros_like(output)], -1)
        if output.ndim > 2 and not (real := self.find_real_tokens(batch, output.shape)).all():
            output = output[real]
        return output.flatten(0, -2)

    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        expected = dense.log_softmax(1)
        return (expected.exp() * (expected - rows.log_softmax(1))).sum(1)

    def measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        heat = self._temperature
        return self._measure(rows, dense) if heat == 1 else heat**2 * self._measure(rows / heat, dense / heat)

    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor:
        probabilities = (dense / self._temperature).softmax(1)
        noise *= probabilities.sqrt()
        return noise - probabilities * noise.sum(1, keepdim=True)


class TokenLabels(Logits):
    """A row for each token."""

    answerers = "tokens"

    def compare(self, answers: Tensor, dense: Tensor) -> Share:
        runs = (answers == dense).double().tensor_split(max(len(dense) // _RUN, 1))
        return _average(torch.stack([run.mean() for run in runs]), len(dense), len(dense))


class NextTokens(TokenLabels):
    """A summary lists tokens, their log probabilities and their weights, from which the divergence is estimated."""

    answer, safe_quality = "next token", 0.9

    def summarize(self, dense: Tensor) -> Tensor:
        if dense.shape[1] <= 6 * _LIKELIEST:
            return dense
        generator, parts = torch.Generator().manual_seed(0), []
        for (part,) in chunk(dense):
            logs = part.log_softmax(1)
            best, tokens = logs.topk(_LIKELIEST)
            totals = logs.exp().scatter_(1, tokens, 0).cumsum(1)
            places = (torch.arange(_LIKELIEST) + torch.rand(len(part), 1, generator=generator)) / _LIKELIEST
            drawn = torch.searchsorted(totals, places * totals[:, -1:]).clamp(max=part.shape[1] - 1)
            tokens, rest = torch.cat([tokens, drawn], 1), (totals[:, -1:] / _LIKELIEST).expand_as(best)
            parts.append(torch.cat([tokens, logs.gather(1, tokens), best.exp(), rest], 1))
        return torch.cat(parts)

    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        if dense.shape == rows.shape:
            return super()._measure(rows, dense)
        tokens, expected, weights = dense.chunk(3, 1)
        # Each term is 0 where the two agree, and so is its gradient, whichever tokens were drawn.
        logs = rows.log_softmax(1).gather(1, tokens.long())
        ratios = (logs - expected).clamp(max=_MOST_LOG_RATIO)
        return (weights * (ratios.exp() - 1 - ratios)).sum(1)


class Embedding(Objective):
    """Without pooling, an output for each token gives a row for each."""

    name, answer, answerers, safe_quality = "1 - cosine", "ten neighbours", "embeddings", 0.9

    def __init__(self, output: str, roles: Roles, pooling: str) -> None:
        super().__init__([output], roles)
        self._pooling = pooling

    def get_answers(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.normalize(rows)

    def compare(self, answers: Tensor, dense: Tensor) -> Share:
        """Each embedding looks for its neighbours among the others."""
        step = -(-len(dense) // _MOST_EMBEDDINGS)
        count = len(dense[::step])
        if not (wanted := min(_NEIGHBOURS, count - 1)):
            return Share(1, count, 1)
        ours, theirs = ((x @ x.T).fill_diagonal_(-2).topk(wanted).indices for x in (answers[::step], dense[::step]))
        kept = _average((ours[:, :, None] == theirs[:, None]).any(2).double().mean(1), count, count * wanted)
        # An embedding that moves changes its neighbours' lists as well as its own.
        return kept._replace(weight=kept.weight / 3)

    def measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        ours, theirs = self.get_answers(rows), self.get_answers(dense)
        return self._measure(rows, dense) + _SIMILARITY_WEIGHT * (ours @ ours.T - theirs @ theirs.T).square().mean(1)

    def _get_rows(self, output: Tensor, batch: Batch) -> Tensor:
        if output.ndim != 3 and (output.ndim, self._pooling) != (2, "none"):
            raise Error(
                f"option '--pooling': {self._pooling} does not suit the output '{self.outputs[0]}' of shape "
                f"{list(output.shape)}; none is for an output that is used as it is, and the others pool tokens"
            )
        if output.ndim == 2:
            return output
        real = self.find_real_tokens(batch, output.shape)
        if self._pooling == "none":
            return output[real]
        if self._pooling != "mean":
            real = real & (real.cumsum(1) == (1 if self._pooling == "cls" else real.sum(1, keepdim=True)))
        return (output * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)

    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        return 1 - torch.cosine_similarity(rows, dense)

    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor:
        size = dense.norm(dim=1, keepdim=True).clamp(min=1e-12)
        direction = dense / size
        return (noise - direction * (noise * direction).sum(1, keepdim=True)) / size
