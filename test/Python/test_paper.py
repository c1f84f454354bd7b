"""Experts, key routers, controls and budgets: values, gradients, exports and decoding, against PyTorch."""

import functools

import numpy as np
import pytest
import torch

import mod_mlir
from harness import assert_close, count_work, rewrite, run_in_steps, run_onnxruntime
from mod_mlir.torch import Module
from paper_reference import GROUPS, HEADS, HIDDEN, WIDTH, Dense, Reference
from torch_reference import assert_same_gradients, compute_loss, make_tensors

DEPTH = {"blocks": [1], "capacity": 0.6, "keys": "routed", "gate": "sigmoid", "router": "linear", "keep_first": 0}
KEYS = DEPTH | {"keys": "router", "key_capacity": 0.3}
EXPERTS = {"blocks": [1], "experts": 3, "capacity": 0.4}
# Whether the model is causal, its rule, and the options for experts and for routing.
CASES = {
    "experts": (False, "topk", EXPERTS | {"blocks": [0, 1], "experts": 2}, None),
    "integrated": (True, "threshold", EXPERTS | {"no_op": True}, None),
    "staged": (True, "threshold", EXPERTS, DEPTH),
    "staged-encoder": (False, "topk", EXPERTS, KEYS | {"window": 3}),
    "keys": (True, "threshold", None, KEYS),
    "window": (True, "threshold", None, KEYS | {"window": 9}),
}
FEEDS = [make_tensors([140, 9, 70]), make_tensors([5, 21], left=True), make_tensors([1])]


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    @functools.cache
    def export(causal):
        path = tmp_path_factory.mktemp("paper") / "dense.onnx"
        Module.from_torch(Dense(causal), make_tensors([6, 4])).save(path)
        return path

    return export


def create(export, causal, rule, experts, routing, **options):
    """A module in which no two experts are alike, and its reference."""
    made = {"experts": experts and experts | {"select": rule}, "routing": routing and routing | {"select": rule}}
    with torch.no_grad():
        module = Module(export(causal), **made, **options)
        torch.manual_seed(1)
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return module, Reference(causal, module, rule, experts, routing)


def as_arrays(feed):
    return {name: each.numpy() for name, each in feed.items()}


def compare(module, reference, feed):
    """Returns the reference's logits."""
    logits = []
    for each in (module, reference):
        for parameter in each.parameters():
            parameter.grad = torch.zeros_like(parameter)
        logits.append(each(**feed)["logits"])
        (compute_loss(logits[-1], feed) + 0.3 * each.router_loss()).backward()
    got, expected = (each.detach().numpy() for each in logits)
    assert_close(got, expected, feed["attention_mask"].numpy() == 1)
    assert_same_gradients(dict(module.named_parameters()), dict(reference.named_parameters()))
    return expected


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(export, name, tmp_path):
    module, reference = create(export, *CASES[name])
    module.save(path := tmp_path / "routed.onnx")
    model, exposed = mod_mlir.compile(path, decode=reference.causal), rewrite(path, "exposed.onnx", "--mod-expose")
    for tensors in FEEDS:
        expected, feed = compare(module, reference, tensors), as_arrays(tensors)
        real, outputs = feed["attention_mask"] == 1, run_onnxruntime(exposed, feed)
        assert_close(outputs["logits"], expected, real)
        assert_close(model(**feed)["logits"], expected, real)
        taken = {label: each[0].nonzero()[:, 0].tolist() for label, each in reference.chosen.items()}
        assert taken == {label: [row for row in outputs[f"mod.rows.{label}"][0] if row >= 0] for label in taken}
        for step in (1, 7, 66) if reference.causal else ():
            assert_close(run_in_steps(model, feed, step, "logits"), expected, real)
            assert model.get_taken() == taken


def test_work_follows_the_routes(export, tmp_path):
    module, reference = create(export, True, "topk", EXPERTS, KEYS)
    module.save(tmp_path / "routed.onnx")
    reference(**FEEDS[0])
    counts = {label: int(each.sum()) for label, each in reference.chosen.items()}
    launches = mod_mlir.compile(tmp_path / "routed.onnx").profile(**FEEDS[0])
    pair = 2 * WIDTH * GROUPS // HEADS
    mask = FEEDS[0]["attention_mask"]
    dense = int(mask.sum()) * (2 * WIDTH + pair + 2 * HIDDEN) + mask.numel() * reference.head.out_features
    experts = sum(counts[f"1.expert{i}"] for i in range(3)) * 2 * HIDDEN
    routed = counts["1"] * (2 * WIDTH + 3) + counts["1.keys"] * pair + experts
    assert count_work(launches, "matmul") == WIDTH * (dense + routed)


def test_a_window_bounds_the_cache_and_the_work(export, tmp_path):
    routing = KEYS | {"blocks": [0, 1], "window": 8, "capacity": 1}
    module, _ = create(export, True, "threshold", None, routing)
    for block in (0, 1):
        module.get_parameter(f"mod.router.{block}.bias").detach().fill_(9)
        module.get_parameter(f"mod.router.{block}.keys.bias").detach().fill_(-2)
    module.save(tmp_path / "routed.onnx")
    model, feed = mod_mlir.compile(tmp_path / "routed.onnx", decode=True), as_arrays(make_tensors([1024]))
    expected = model(**feed)["logits"]
    assert_close(run_in_steps(model, feed, 1, "logits"), expected)
    kept, row = sum(len(model.get_taken()[f"{block}.keys"]) for block in (0, 1)), 2 * 4 * WIDTH * GROUPS // HEADS
    assert 0 < kept < 200
    assert model.cache_bytes < row * (1.6 * kept + 2 * 50)
    dense = mod_mlir.compile(export(True))
    ours, theirs = (count_work(each.profile(**feed), "attention") for each in (model, dense))
    assert ours < theirs / 2

    model.rewind(1024 - 16)
    assert_close(model.append(**{name: each[:, -16:] for name, each in feed.items()})["logits"], expected[:, -16:])
    with pytest.raises(mod_mlir.Error, match="its window has moved on"):
        model.rewind(500)
    # So a prompt that shares no more than that begins again.
    assert model.generate(feed["input_ids"][:, :500], 1, reuse=True)[0, -1] == expected[0, 499].argmax()
    assert_close(model.append(input_ids=feed["input_ids"][:, 500:501])["logits"], expected[:, 500:501])


@pytest.mark.parametrize("rule", ["topk", "threshold"])
def test_controls(export, rule, tmp_path):
    module, reference = create(export, True, rule, None, DEPTH | {"blocks": [0, 1]})
    module.save(path := tmp_path / "routed.onnx")
    controlled = rewrite(path, "controlled.onnx", "--mod-add-controls")
    model, tensors = mod_mlir.compile(controlled, decode=rule != "topk"), make_tensors([100, 7])
    feed, counts = as_arrays(tensors), []
    for capacity, threshold in ((1, 0), (0.29, 0.5), (0.001, -0.5)):
        for each in (module, reference):
            each.capacity, each.threshold = capacity, threshold
        expected, real = compare(module, reference, tensors), feed["attention_mask"] == 1
        counts.append(int(reference.chosen["0"][0].sum()))
        model.set_controls(capacity, [threshold] * 2)
        assert_close(model(**feed)["logits"], expected, real)
        controls = {"mod.controls": np.array([[capacity, threshold]] * 2, "f4")}
        assert_close(run_onnxruntime(controlled, feed | controls)["logits"], expected, real)
        if rule != "topk":
            assert model.generate(feed["input_ids"][:1], 1)[0, -1] == expected[0, -1].argmax()
            assert len(model.get_taken()["0"]) == counts[-1]
    assert counts == [60, 29, 1] if rule == "topk" else counts[1] < counts[0] < counts[2]
    assert len(module._libraries) == 1
    for capacity, message in ((0, r"a capacity in \(0, 1\]"), ([1, 1, 1], "one number or 2")):
        with pytest.raises(mod_mlir.Error, match=message):
            model.set_controls(capacity)
    with pytest.raises(mod_mlir.Error, match="has no controls"):
        mod_mlir.compile(export(True)).set_controls(0.5)


def test_routers_share_a_budget(export):
    module, reference = create(export, True, "threshold", None, DEPTH | {"blocks": [0, 1]}, budget=0.25)
    feed, soft = FEEDS[0], {}

    def choose(label, scores, real, *rest, original=reference.choose, **options):
        soft[label] = (scores.sigmoid() * real).sum(1)
        return original(label, scores, real, *rest, **options)

    def count_flops(tokens):
        return (2 * WIDTH * (2 * WIDTH + 2 * WIDTH * GROUPS // HEADS + 2 * HIDDEN + tokens) * tokens).sum()

    reference.choose = choose
    module(**feed), reference(**feed)
    lengths = feed["attention_mask"].sum(1)
    taken = sum(count_flops(reference.chosen[label].sum(1) + each - each.detach()) for label, each in soft.items())
    expected = (taken + 2 * 2 * WIDTH * lengths.sum()) / (2 * count_flops(lengths))
    torch.testing.assert_close(module.flops(), expected)
    for each in reference.parameters():
        each.grad = torch.zeros_like(each)
    module.budget_loss().backward(), (expected - 0.25).square().backward()
    assert_same_gradients(dict(module.named_parameters()), dict(reference.named_parameters()))

    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for step in range(100):
        optimizer.zero_grad()
        feed = make_tensors([40, 33, 25, 40], seed=step)
        (compute_loss(module(**feed)["logits"], feed) + 30 * module.budget_loss()).backward()
        optimizer.step()
    assert module.flops().item() == pytest.approx(0.25, abs=0.07)


def test_experts_from_torch():
    dense = Dense(True)
    module = Module.from_torch(dense, make_tensors([6, 4]), experts={"blocks": 1, "experts": 2})
    names = {name for name in module.state_dict() if "mlp.0.weight" in name}
    assert names == {"blocks.0.mlp.0.weight", *(f"mod.expert.1.{i}.blocks.1.mlp.0.weight" for i in (0, 1))}
    parameters = dict(module.named_parameters())
    for name, original in dense.blocks[1].mlp.named_parameters():
        copies = [parameters[f"mod.expert.1.{i}.blocks.1.mlp.{name}"] for i in (0, 1)]
        assert all(torch.equal(each, original) and each.requires_grad for each in copies)
        assert len({each.data_ptr() for each in (original, *copies)}) == 3
