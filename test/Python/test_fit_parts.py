"""The mathematics of a fit, each part against a slow way to the same answer."""

import itertools
import random
from collections import Counter

import pytest
import torch

from mod_mlir._fit.budget import Budget
from mod_mlir._fit.data import _spread
from mod_mlir._fit.exam import Marks, Score
from mod_mlir._fit.objective import Embedding, Logits, NextTokens, count_equal
from mod_mlir._fit.plan import Choice, Plan
from mod_mlir._fit.planner import Frontier
from mod_mlir._fit.probe import Reading
from mod_mlir._fit.pruning import Moments, rank_channels
from mod_mlir._fit.ranking import Ranking
from mod_mlir._fit.share import Share
from mod_mlir._fit.survey import _regress, _regress_update
from mod_mlir._fit.teacher import Unit
from mod_mlir._fit.usage import Usage, find_collapses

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
    frontier = Frontier(choices)
    for cost in (0.9, 0.75, 0.6):
        ways = frontier.meet(cost).values()
        assert sum(way.saving for way in ways) >= 1 - cost
        assert sum(way.damage for way in ways) == pytest.approx(min(d for saving, d in totals if saving >= 1 - cost))
    saved = sum(way.saving for way in frontier.allow(0.7).values())
    assert saved == max(saving for saving, damage in totals if damage <= 0.7)
    assert frontier.least_cost == pytest.approx(1 - max(totals)[0])


@pytest.mark.parametrize("size", [1, 3])
def test_pruning_drops_what_others_can_replace(size):
    """Channel 4 copies channel 1, and nothing that matters reads channel 2."""
    generator = torch.Generator().manual_seed(0)
    hidden, projection = torch.randn(2000, 6, size, generator=generator), torch.randn(6, size, 5, generator=generator)
    hidden[:, 4], projection[2, :, :4], projection[2, :, 4] = -hidden[:, 1], 0, 9
    hidden, projection = hidden.flatten(1), projection.flatten(0, 1)
    gradients = torch.nn.functional.pad(torch.randn(2000, 4, generator=generator), (0, 1))
    moments = Moments(6 * size, 5)
    for parts in zip(hidden.split(700), gradients.split(700), strict=True):
        moments.add(*parts)
    channels = rank_channels(moments, projection, 6)
    assert set(channels.order[4:].tolist()) in ({2, 1}, {2, 4})
    damages = channels.measure_damages(moments.gradients).tolist()
    for count in (6, 4, 2):
        kept = hidden.view(2000, 6, size)[:, channels.order[:count]].flatten(1)
        effects = (gradients * (hidden @ projection - kept @ channels.repair(count))).sum(1).square().sum().item()
        assert effects == pytest.approx(damages[count], rel=0.2, abs=0.02 * damages[0])
        assert count == 2 or effects < 1e-3 * damages[0]


def test_a_cheap_update_spends_its_rank_where_it_matters():
    x = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    down, up = _regress_update(Reading(x, x * torch.tensor([2, 1, 0, 0]), x * torch.tensor([0, 1, 0, 0])), 1)
    assert torch.allclose(down @ up, torch.tensor([0.0, 1, 0, 0]).diag(), atol=0.08)


def test_a_summary_gives_the_divergence():
    generator, objective = torch.Generator().manual_seed(0), NextTokens(["y"], ROLES, 1, False)
    dense = 2 * torch.randn(200, 3000, generator=generator)
    rows, summary = dense + 0.5 * torch.randn(dense.shape, generator=generator), objective.summarize(dense)
    assert summary.numel() < dense.numel() / 5
    assert torch.isclose(objective.measure(rows, summary).mean(), objective.measure(rows, dense).mean(), rtol=0.03)
    assert objective.measure(dense + 3, summary).abs().max() < 1e-5


def test_passages_are_ranked_within_their_query():
    ranking = Ranking(["y"], {"ids": "tokens"} | ROLES)
    ids = torch.tensor([[5, 9, 1, 9, 0], [5, 6, 9, 1, 9], [5, 9, 2, 3, 9], [5, 6, 9, 4, 9], [7, 9, 1, 9, 0]])
    dense, shifted, swapped = (
        ranking.get_rows({"y": torch.tensor(scores)[:, None]}, {"ids": ids, "keep": ids != 0})
        for scores in ([1.0, 8, 2, 7, 3], [2.0, 7, 3, 6, 3], [2.0, 7, 1, 6, 3])
    )
    assert ranking.get_answers(dense).tolist() == [1, 0]
    assert ranking.compare(ranking.get_answers(swapped), ranking.get_answers(dense))[:2] == (0.5, 2)
    assert ranking.measure_softly(shifted, dense).sum() < 0.1 * ranking.measure_softly(swapped, dense).sum()


@pytest.mark.parametrize("kind", ["labels", "neighbours"])
def test_an_interval_covers_the_truth(kind):
    generator, embedding = torch.Generator().manual_seed(0), Embedding("y", ROLES, "none")

    def draw():
        if kind == "labels":
            return count_equal(torch.rand(200, generator=generator) < 0.98, torch.ones(200))
        dense, noise = torch.randn(2, 100, 8, generator=generator)
        return embedding.compare(*map(embedding.get_answers, (dense + 0.1 * noise, dense)))

    shares = [draw() for _ in range(300)]
    truth = sum(each.mean for each in shares) / len(shares)
    assert sum(each.bound(-2.576) <= truth <= each.bound(2.576) for each in shares) >= 294
    assert sum(each.bound(-0.5) <= truth <= each.bound(0.5) for each in shares) < 210


def test_a_budget_counts_other_lengths_and_copying():
    def get_room(own, longer, copying, count=1000):
        own, longer = (Score(Share(mean, count, count), 0, None) for mean in (own, longer))
        return Budget(0.95, None).get_room(Marks(own, {512: longer}, copying), Marks(own, {}, 0.9), caution=1)

    assert get_room(0.97, 0.97, 0.89) > 1
    assert get_room(0.97, 0.97, 0.89, count=20) < 1
    assert get_room(0.97, 0.9, 0.89) < 1
    assert get_room(0.97, 0.97, 0.8) < 1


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
    found = find_collapses(Usage(plan, 1000, taken=taken, tied=Counter({units[3]: 900, units[4]: 1000})), "news")
    assert [message.split()[3] for message in found] == ["1.mlp", "2.mlp", "3.mlp"]
    assert "on news, it takes 2% of the tokens, and should take 50%" in found[0]


@pytest.mark.parametrize("start", [0, 0.3, 0.9])
def test_a_few_batches_span_the_lengths(start):
    order = _spread(100, start)
    assert sorted(order) == list(range(100))
    for first in range(90):
        assert {rank // 25 for rank in order[first : first + 10]} == {0, 1, 2, 3}


def test_hidden_states_give_a_row_for_each_real_token():
    output, batch = torch.arange(8.0).reshape(2, 4, 1), {"keep": torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])}
    assert Embedding("y", ROLES, "none").get_rows({"y": output}, batch)[:, 0].tolist() == [0, 1, 5, 6, 7]
