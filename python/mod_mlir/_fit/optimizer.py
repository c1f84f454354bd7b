"""An optimiser for a few hundred small steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Orthogonal(torch.optim.Optimizer):  # type: ignore[misc]
    """Momentum whose singular values are all made equal, as in Muon, for matrices with one short side.

    A few large features dominate a transformer's gradients. Adam follows those, and leaves most of a rank unused.
    """

    def __init__(self, parameters: Iterable[Any], lr: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    def step(self) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                for matrix in group["params"]:
                    velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
                    velocity.mul_(group["momentum"]).add_(matrix.grad)
                    matrix.sub_(_equalize(matrix.grad + group["momentum"] * velocity), alpha=group["lr"])


def _equalize(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _equalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-30)
    squares, axes = torch.linalg.eigh(matrix @ matrix.T)
    return (axes * (squares.clamp(min=0) + 1e-6).rsqrt()) @ axes.T @ matrix
