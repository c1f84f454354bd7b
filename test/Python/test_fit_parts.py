"""The mathematics of a fit, each part against a slow way to the same answer."""

import itertools
import random
from collections import Counter

import pytest
import torch

from mod_mlir import Error
from mod_mlir._fit.data import _spread
from mod_mlir._fit.objective import Embedding, Logits
from mod_mlir._fit.plan import Choice, Frontier, Plan
from mod_mlir._fit.scores import Score, find_collapses
from mod_mlir._fit.survey import _regress
from mod_mlir._fit.teacher import Unit

ROLES = {"keep": "mask"}


@pytest.mark.parametrize("seed", range(3))
def test_the_frontier_is_the_best_of_all_plans(seed):
    draw = random.Random(seed)
    choices = {
        Unit(block, "mlp"): [Choice(c, draw.randrange(1, 8) / 32, draw.random()) for c in (0, 0.25, 0.5)]
        for block in range(4)
    }
    plans = itertools.product(*([Choice(1, 0, 0), *ways] for ways in choices.values()))
    totals = [(sum(way.saving for way in plan), sum(way.damage for way in plan)) for plan in plans]
    frontier = Frontier(choices, "topk")

    def get_saving(plan):
        return sum(way.saving for u, c in plan.capacities.items() for way in choices[u] if way.capacity == c)

    for flops in (0.9, 0.75, 0.6):
        plan = frontier.meet(flops)
        assert get_saving(plan) >= 1 - flops
        assert frontier.get_damage(plan) == pytest.approx(min(d for saving, d in totals if saving >= 1 - flops))
    assert get_saving(frontier.allow(0.7)) == max(saving for saving, damage in totals if damage <= 0.7)
    with pytest.raises(Error, match="routing every unit still leaves"):
        frontier.meet(0.01)


@pytest.mark.parametrize(
    "objective", [Logits(["y"], ROLES, 1, False), Logits(["y"], ROLES, 4, False), Embedding("y", ROLES, "none")]
)
def test_drawn_rows_predict_the_loss(objective):
    generator = torch.Generator().manual_seed(0)
    dense, change = torch.randn(2, 1, 7, generator=generator, dtype=torch.float64) * torch.tensor([[[2]], [[1e-3]]])
    drawn = objective.draw(dense.repeat(100_000, 1), generator)
    loss, _ = objective.differentiate(dense + change, dense.clone())
    assert (drawn @ change[0]).square().mean() / 2 == pytest.approx(loss, rel=0.02)


def test_pooling_leaves_out_padding():
    output, batch = torch.arange(8.0).reshape(2, 4, 1), {"keep": torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])}
    pooled = {
        way: Embedding("y", ROLES, way).get_rows({"y": output}, batch)[:, 0].tolist() for way in ("mean", "cls", "last")
    }
    assert pooled == {"mean": [0.5, 6], "cls": [0, 5], "last": [1, 7]}
    assert Logits(["y"], ROLES, 1, False).get_rows({"y": output}, batch).tolist() == [[i, 0] for i in (0, 1, 5, 6, 7)]


def test_regression_does_not_flatter_itself():
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(300, 200, generator=generator), torch.randn(300, generator=generator)
    assert torch.corrcoef(torch.stack([_regress(x, noise)[2], noise]))[0, 1] < 0.15
    weight, _, scores = _regress(x[:, :5] * torch.tensor([1, 100, 1, 1, 1]), x[:, 0] + x[:, 1])
    assert weight.tolist() == pytest.approx([0.7, 0.007, 0, 0, 0], rel=0.1, abs=0.005)
    assert torch.corrcoef(torch.stack([scores, x[:, 0] + x[:, 1]]))[0, 1] > 0.99


def test_collapsed_routers_are_named():
    units = [Unit(block, "mlp") for block in range(5)]
    plan = Plan(dict(zip(units, [0.5, 0.5, 0.5, 0.5, 0], strict=True)), "threshold")
    taken = Counter(dict(zip(units, [450, 20, 990, 500, 0], strict=True)))
    found = find_collapses(Score(plan, 1000, taken=taken, tied=Counter({units[3]: 900, units[4]: 1000})), "news")
    assert [message.split()[3] for message in found] == ["1.mlp", "2.mlp", "3.mlp"]
    assert "on news, it takes 2% of the tokens, and should take 50%" in found[0]


@pytest.mark.parametrize("start", [0, 0.3, 0.9])
def test_a_few_batches_span_the_lengths(start):
    order = _spread(100, start)
    assert sorted(order) == list(range(100))
    for first in range(90):
        assert {rank // 25 for rank in order[first : first + 10]} == {0, 1, 2, 3}
