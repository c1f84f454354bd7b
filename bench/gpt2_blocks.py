"""GPT-2 small's blocks in PyTorch, dense and with the paper's routing, for one sequence on any device."""

import torch
from torch import Tensor, nn

from peer_models import Block
from shapes import CAPACITY_DIVISOR, SHAPES

SHAPE = SHAPES["GPT-2"]
WIDTH = SHAPE.width


class RoutedBlock(nn.Module):  # type: ignore[misc]
    """Runs a block on the top eighth of one sequence. Routing keeps order, so the causal mask stays right."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block, self.router = block, nn.Linear(WIDTH, 1)

    def calibrate(self, x: Tensor) -> None:
        """Moves the bias so that, on `x`, a threshold selects what top-k does."""
        k = x.shape[1] // CAPACITY_DIVISOR
        self.router.bias.data -= self.router(x).flatten().topk(k + 1).values[-2:].mean()

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x[0])
        rows = scores[:, 0].topk(x.shape[1] // CAPACITY_DIVISOR).indices.sort().values
        picked = x[0, rows]
        return x[0].index_put((rows,), picked + scores[rows] * (self.block(picked[None])[0] - picked))[None]


def build(x: Tensor) -> tuple[nn.Module, nn.Module, dict[str, Tensor]]:
    """The dense model, the routed one with routers calibrated on `x`, and those by mod-opt's names."""
    torch.manual_seed(0)
    blocks = [Block(SHAPE) for _ in range(SHAPE.layers)]
    routed, routers = nn.Sequential(), {}
    for number, block in enumerate(blocks):
        routed.append(RoutedBlock(block) if number % 2 else block)
        if number % 2:
            routed[-1].calibrate(x)
            routers[f"mod.router.{number}.weight"] = routed[-1].router.weight.data[0]
            routers[f"mod.router.{number}.bias"] = routed[-1].router.bias.data
        x = routed[-1](x)
    return nn.Sequential(*blocks).eval(), routed.eval(), routers
