"""The router that keeps a prompt's surprising tokens: later ones come back for them, and no regression foresees them.

It learns to tell random tokens from text. That does better than picking the tokens whose regressed keys are the worst.
"""

import torch
from torch import Tensor

from ..student import SCORE_SIZE
from .keys import extend, solve


def _prepare(stream: Tensor) -> Tensor:
    return extend(torch.rms_norm(stream, stream.shape[1:], eps=1e-6))


class Router:
    def __init__(self, stream: Tensor, is_random: Tensor, text: Tensor, share: float) -> None:
        """It learns from the tokens of `stream`. Its `share` is of tokens like those of `text`."""
        x = _prepare(stream)
        self._fitted = solve(x.T @ x, x.T @ is_random.float()[:, None])[:, 0]
        self._scores, self.share = _prepare(text) @ self._fitted, share

    def get_parameters(self) -> Tensor:
        """A weight above a bias."""
        weight, bias = self._fitted[:-1], self._fitted[-1:]
        if self.share in (0, 1):
            return torch.cat([torch.zeros_like(weight), torch.full_like(bias, 2 * self.share - 1)])
        return SCORE_SIZE * torch.cat([weight, bias - self._scores.quantile(1 - self.share)])
