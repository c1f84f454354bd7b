"""How far a model's output is from the dense model's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._description import Roles, list_real_tokens
from .._tools import Error
from .data import Batch

# Rows of a vocabulary's width are taken a few at a time, so that their temporaries stay in the cache.
_CHUNK_ELEMENTS = 1 << 18


def chunk(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _CHUNK_ELEMENTS // tensors[0].shape[1])
    return zip(*(each.split(rows) for each in tensors), strict=True)


class Objective(ABC):
    """Compares rows: one for each prediction, or for each embedding."""

    name: str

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

    def differentiate(self, rows: Tensor, dense: Tensor) -> tuple[float, Tensor]:
        """The mean training loss, and its gradient, which takes the place of `dense`."""
        total = 0.0
        for part, target in chunk(rows.detach(), dense):
            loss = self._measure_softly(part.requires_grad_(), target).sum() / len(rows)
            target.copy_(torch.autograd.grad(loss, part)[0])
            total += loss.item()
        return total, dense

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

    def _measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        return self._measure(rows, dense)


class Logits(Objective):
    """A single logit counts as two classes."""

    name = "KL divergence"

    def __init__(self, outputs: list[str], roles: Roles, temperature: float, picks_token: bool) -> None:
        super().__init__(outputs, roles)
        self._temperature, self._picks_token = temperature, picks_token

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

    def _measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        heat = self._temperature
        return self._measure(rows, dense) if heat == 1 else heat**2 * self._measure(rows / heat, dense / heat)

    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor:
        probabilities = (dense / self._temperature).softmax(1)
        noise *= probabilities.sqrt()
        return noise - probabilities * noise.sum(1, keepdim=True)


class Embedding(Objective):
    name = "1 - cosine"

    def __init__(self, output: str, roles: Roles, pooling: str) -> None:
        super().__init__([output], roles)
        self._pooling = pooling

    def _get_rows(self, output: Tensor, batch: Batch) -> Tensor:
        if output.ndim != (2 if self._pooling == "none" else 3):
            raise Error(
                f"option '--pooling': {self._pooling} does not suit the output '{self.outputs[0]}' of shape "
                f"{list(output.shape)}; none is for an output that is pooled already, and the others for tokens"
            )
        if self._pooling == "none":
            return output
        real = self.find_real_tokens(batch, output.shape)
        if self._pooling != "mean":
            real = real & (real.cumsum(1) == (1 if self._pooling == "cls" else real.sum(1, keepdim=True)))
        return (output * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)

    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        return 1 - torch.cosine_similarity(rows, dense)

    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor:
        size = dense.norm(dim=1, keepdim=True).clamp(min=1e-12)
        direction = dense / size
        return (noise - direction * (noise * direction).sum(1, keepdim=True)) / size
