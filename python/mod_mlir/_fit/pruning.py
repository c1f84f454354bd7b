"""Which of a unit's heads or columns to remove first, and the projection that best does without them.

With hidden values h, projection W and A the mean of h' h, least squares lets the channels that stay stand in for those
that go. What is then lost follows from the inverse of A, as in the method called Optimal Brain Surgeon.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Added to A's diagonal, as a share of it. It keeps a repair near the original where the data says little.
_RIDGE = 0.02
# Columns go in so many rounds, and products like widths that are multiples of this.
_ROUNDS, _COLUMN_STEP = 24, 32
_STRIPS = 4


class Moments:
    """Sums over tokens, in which each counts by how much the loss depends on it."""

    def __init__(self, hidden: int, width: int) -> None:
        self._inputs, self.gradients = torch.zeros(hidden, hidden), torch.zeros(width, width)
        self.weight = 0.0

    def add(self, hidden: Tensor, gradients: Tensor) -> None:
        """Weighing by the gradient's square would leave the sum to a few tokens."""
        sizes = gradients.norm(dim=1, keepdim=True)
        weights = sizes + 0.1 * sizes.mean()
        hidden, step = hidden * weights.sqrt(), -(-hidden.shape[1] // _STRIPS)
        for start in range(0, hidden.shape[1], step):  # Little more than the upper triangle.
            self._inputs[start : start + step, start:].addmm_(hidden[:, start : start + step].T, hidden[:, start:])
        self.gradients.addmm_(gradients.T, gradients)
        self.weight += float(weights.sum())

    def get_gram(self) -> Tensor:
        """The mean of h' h, with its ridge."""
        gram = (self._inputs.triu() + self._inputs.triu(1).T) / max(self.weight, 1e-30)
        squares = gram.diagonal()
        squares += _RIDGE * squares + 1e-4 * squares.mean() + 1e-12
        return gram


class Channels(NamedTuple):
    """A unit's heads or columns, best first."""

    order: Tensor
    factor: Tensor
    """L, where L L' is A in that order."""
    whitened: Tensor
    """L' W. Its row j is what hidden value j adds to those before it."""

    def repair(self, count: int) -> Tensor:
        """The projection of the first `count`."""
        rows = count * len(self.factor) // len(self.order)
        return torch.linalg.solve_triangular(self.factor[:rows, :rows].T, self.whitened[:rows], upper=True)

    def measure_damages(self, gradients: Tensor) -> Tensor:
        """For each count that is kept, the sum of (g . error)^2, if gradients and errors are independent."""
        each = ((self.whitened @ gradients) * self.whitened).view(len(self.order), -1).sum(1)
        return torch.cat([each.flip(0).cumsum(0).flip(0), torch.zeros(1)])


def list_widths(count: int) -> list[int]:
    """How many of `count` channels may stay, from all of them down."""
    step = max(count // _ROUNDS, 1)
    step -= step % _COLUMN_STEP * (step > _COLUMN_STEP)
    return [count, *reversed(range(step, count, step))]


def rank_channels(moments: Moments, projection: Tensor, count: int) -> Channels:
    """Each round removes those whose loss costs the least, and repairs the others."""
    gram, size = moments.get_gram(), len(projection) // count
    inverse, weights = torch.cholesky_inverse(torch.linalg.cholesky(gram)), projection
    weighed, left, removed = projection @ moments.gradients, torch.arange(count), []

    def get_rows(channels: Tensor) -> Tensor:
        return (channels[:, None] * size + torch.arange(size)).flatten()

    for width in list_widths(count)[1:]:
        own = get_rows(torch.arange(len(left))).view(-1, size)
        blocks = inverse[own[:, :, None], own[:, None]]
        ranks = ((blocks.inverse() @ weights[own]) * weighed[own]).sum((1, 2)).argsort(descending=True, stable=True)
        stay, go = get_rows(ranks[:width]), get_rows(ranks[width:])
        across = inverse[go][:, stay]
        shift = torch.linalg.solve(inverse[go][:, go], across).T
        inverse = inverse[stay][:, stay].addmm_(shift, across, alpha=-1)
        weights, weighed = (each[stay] - shift @ each[go] for each in (weights, weighed))
        removed.append(left[ranks[width:]])
        left = left[ranks[:width]]
    order = torch.cat([left, *reversed(removed)])
    rows = get_rows(order)
    factor = torch.linalg.cholesky(gram[rows][:, rows])
    return Channels(order, factor, factor.T @ projection[rows])
