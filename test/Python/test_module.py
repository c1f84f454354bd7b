"""mod_mlir.torch.Module as a torch.nn.Module."""

import copy
import ctypes
import gc
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import mod_mlir
from harness import EMULATOR, assert_close, run_onnxruntime, write_text_model
from mod_mlir.torch import Module, RouterMetrics
from mod_mlir.torch._memory import Arena
from torch_reference import assert_same_gradients, make_tensors
from transformer import make_inputs

ROUTING = {"preset": "paper", "capacity": 0.5, "select": "threshold"}
FEED, OTHER_FEED = make_tensors([12, 7]), make_tensors([5, 9, 9], seed=1)
REAL = FEED["attention_mask"].numpy() == 1


@pytest.fixture(scope="module")
def template(dense):
    return Module(dense, routing=ROUTING, select="topk")


@pytest.fixture
def module(template):
    return copy.deepcopy(template)


def compute_loss(module, feed=FEED):
    output = module(**feed)["output"]
    return output[feed["attention_mask"] == 1].sin().mean() + module.router_loss()


def find_gradients(module, feed=FEED):
    return torch.autograd.grad(compute_loss(module, feed), list(module.parameters()))


def assert_equal(got, expected):
    torch.testing.assert_close(list(got), list(expected), rtol=0, atol=0)


def test_gradients_accumulate_and_calls_interleave(module):
    expected = [a + b for a, b in zip(find_gradients(module), find_gradients(module, OTHER_FEED), strict=True)]
    first, second = compute_loss(module), compute_loss(module, OTHER_FEED)
    first.backward()
    second.backward()
    assert_equal((each.grad for each in module.parameters()), expected)
    assert torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01) > 0.01
    assert torch.cat([each.grad.flatten() for each in module.parameters()]).norm() == pytest.approx(0.01, rel=1e-3)


def test_the_graph_follows_autograds_rules(module):
    parameters, loss = list(module.parameters()), compute_loss(module)
    expected = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert_equal(torch.autograd.grad(loss, parameters[-3:], retain_graph=True), expected[-3:])
    assert_equal(torch.autograd.grad(loss, parameters), expected)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = compute_loss(module)
    with torch.no_grad():
        parameters[5] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_arrive_while_stages_remain(tmp_path):
    """A stage ends after 8 MB of gradients, so here after each matrix."""
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((1500, 1500), "f4") / 40 for name in "abc"}
    text = """g (float[n, 1500] x) => (float[n, 1500] y) {
        p = MatMul(x, a) q = Tanh(p) r = MatMul(q, b) s = Tanh(r) t = MatMul(s, c) y = Add(t, p) }"""
    module, progress = Module(write_text_model(tmp_path / "m.onnx", text, weights=weights)), []
    expected = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
    (a, b, c), x = expected.values(), torch.from_numpy(random.standard_normal((3, 1500), "f4"))
    (((x @ a).tanh() @ b).tanh() @ c + x @ a).square().sum().backward()
    with module.profile() as entries:
        loss = module(x)["y"].square().sum()
        torch.autograd.grad(loss, module.c, retain_graph=True)
        assert list(entries) == ["forward", "backward.0"]
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _: progress.append(list(entries)[-1]))
        loss.backward()
    assert progress == ["backward.0", "backward.1", "backward.2"]
    assert_same_gradients(dict(module.named_parameters()), expected)
    assert all(launch.seconds > 0 for launches in entries.values() for launch in launches)


def test_inference_saves_nothing(module):
    expected = module(**FEED)["output"].detach().numpy()
    with module.profile() as entries, torch.inference_mode():
        output = module(FEED["input_ids"], attention_mask=FEED["attention_mask"])["output"]
    assert list(entries) == ["run"]
    assert_close(output.numpy(), expected, REAL)


def test_threads_change_nothing(dense):
    feed = make_tensors([200, 130])
    assert_equal(*(find_gradients(Module(dense, routing=ROUTING, select="topk", threads=n), feed) for n in (1, 3)))


def test_frozen_weights_are_not_parameters(dense, module):
    routers = Module(dense, ["mod.router.*"], routing=ROUTING, select="topk")
    assert list(routers.state_dict()) == ["mod.router.1.weight", "mod.router.1.bias"]
    work = []
    for each in (routers, module):
        with each.profile() as entries:
            compute_loss(each).backward()
        work.append(sum(launch.work for name in entries if name != "forward" for launch in entries[name]))
    assert_same_gradients(dict(routers.named_parameters()), dict(module.mod.named_parameters("mod")))
    assert work[0] < work[1] / 10


def test_routers_are_known_under_any_name(dense, tmp_path):
    mod_mlir.convert(dense, path := tmp_path / "routed.onnx", **ROUTING)
    path.write_bytes(path.read_bytes().replace(b"mod.router.", b"my.chooser."))
    module = Module(path, ["my.*"])
    assert list(module.state_dict()) == ["my.chooser.1.weight", "my.chooser.1.bias"]
    module(**FEED)
    module.router_loss().backward()
    assert module.get_parameter("my.chooser.1.bias").grad.item() != 0


def test_state_and_saved_files(dense, module, tmp_path):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter *= 0.9
        module.get_parameter("mod.router.1.bias").fill_(5)  # A threshold now takes more than top-k does.
    torch.save(module.state_dict(), tmp_path / "state.pt")
    other = Module(shutil.copy(dense, tmp_path / "gone.onnx"), routing=ROUTING, select="topk")
    (tmp_path / "gone.onnx").unlink()
    assert not torch.equal(compute_loss(other), compute_loss(module))
    other.load_state_dict(torch.load(tmp_path / "state.pt"), assign=True)
    assert torch.equal(compute_loss(other), compute_loss(module))

    other.save(tmp_path / "top k.onnx", select="topk")
    other.save(tmp_path / "causal.onnx")
    outputs = []
    for module.select, name in (("topk", "top k.onnx"), (None, "causal.onnx")):
        outputs.append(run_onnxruntime(tmp_path / name, make_inputs([12, 7])))
        assert list(outputs[-1]) == ["output"]
        assert_close(module(**FEED)["output"].detach().numpy(), outputs[-1]["output"], REAL)
    assert not np.allclose(*(each["output"][REAL] for each in outputs))
    torch.testing.assert_close(Module(tmp_path / "causal.onnx").state_dict(), module.state_dict(), rtol=0, atol=0)


def test_tied_weights_and_awkward_names(tmp_path):
    table = np.random.default_rng(0).standard_normal((7, 5)).astype("f4")
    text = "g (int64[n] ids) => (float[n, 7] y) { x = Gather(a, ids) s = Mul(x, c) y = MatMul(s, b) }"
    model = onnx.load(write_text_model(tmp_path / "m.onnx", text, weights={"a": table, "b": table.T, "c": table[0]}))
    model.graph.initializer[0].name = model.graph.node[0].input[0] = "save.type"
    model.graph.initializer[2].name = model.graph.node[1].input[1] = "onnx::/Mul 1"
    onnx.save(model, tmp_path / "m.onnx")
    module, ids = Module(tmp_path / "m.onnx"), torch.tensor([3, 1, 3])
    module.load_state_dict(module.state_dict())
    a, c = torch.tensor(table, requires_grad=True), torch.tensor(table[0], requires_grad=True)
    for y in (module(ids)["y"], (a[ids] * c) @ a.T):
        y.square().sum().backward()
    assert_same_gradients(dict(module.named_parameters()), {"save.type": a, "onnx::/Mul 1": c})


def test_a_vector_shared_by_norms_is_doubted(tmp_path, dense, recwarn):
    Module(dense, routing={"keys": "all"})
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        a = LayerNormalization(x, scale) b = MatMul(a, w) same = Identity(scale) y = LayerNormalization(b, same) }"""
    weights = {"scale": np.ones(4, "f4"), "w": np.arange(16, dtype="f4").reshape(4, 4)}
    path = write_text_model(tmp_path / "m.onnx", text, weights=weights)
    Module(path, ["w"])
    assert not recwarn
    with pytest.warns(mod_mlir.CompilerWarning, match="several norms share scale,"):
        Module(path)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda module: module(ids=FEED["input_ids"]), r"expected the inputs \['input_ids', 'attention_mask'\]"),
        (lambda module: module(FEED["input_ids"], **FEED), "got 1 by position"),
        (lambda module: module(**make_inputs([3])), "'input_ids': expected a tensor, got ndarray"),
        (lambda module: module(torch.ones(1, 1), torch.ones(1, 1)), "'input_ids': expected torch.int64, got torch.f"),
        (lambda module: module(*torch.ones(2, 1, 1, requires_grad=True)), "'input_ids' requires a gradient"),
        (lambda module: module(**FEED | {"input_ids": FEED["input_ids"].to("meta")}), "on cpu, got one on meta"),
        (lambda module: module(**FEED | {"input_ids": FEED["input_ids"] + 101}), "out of range"),
        (lambda module: module(**FEED | {"input_ids": OTHER_FEED["input_ids"]}), "expected shape"),
        (lambda module: module.half()(**FEED), "expected torch.float32, got torch.float16"),
        (lambda module: module.to("meta")(**FEED), "on the CPU or a CUDA device, got meta"),
        (lambda module: module.router_loss(), "before the module is called"),
        (lambda module: module.save("/no such folder/model.onnx"), "no such folder"),
    ],
)
def test_misuse(module, action, message):
    with pytest.raises(mod_mlir.Error, match=message):
        action(module)


def test_bad_options(dense, module):
    for action, message in [
        (lambda: Module(dense.with_name("missing.onnx")), "missing.onnx: no such file"),
        (lambda: Module(dense, []), "expected a glob"),
        (lambda: Module(dense, "nothing.*"), r"nothing\.\*"),
        (lambda: Module(dense, routing={"capacity": 2}), "option 'capacity'"),
        (lambda: Module(dense, routing={}, select="best")(**FEED), "option 'select'"),
        (lambda: Module(dense, precision="tf32")(**FEED), "option '--precision'"),
        (lambda: Module(dense).router_metrics(), "the model has no routers"),
    ]:
        with pytest.raises(mod_mlir.Error, match=message):
            action()
    with pytest.raises(TypeError, match="pickle its state_dict"):
        pickle.dumps(module)


def test_metrics():
    total = sum([RouterMetrics(1, 1, 2, 6), RouterMetrics(2, 0, 1, 7)], RouterMetrics())
    assert str(total) == "accuracy 80.0%, precision 75.0%, recall 50.0%"
    assert math.isnan(RouterMetrics(0, 0, 1, 7).precision)


def test_steps_reuse_their_memory(module):
    feed, addresses = make_tensors([300] * 4), []
    gc.disable()  # A cycle would keep a step's tensors.
    try:
        for _ in range(3):
            module.zero_grad()
            output = module(**feed)["output"]
            output.sum().backward()
            addresses.append(output.data_ptr())
            del output
    finally:
        gc.enable()
    assert addresses[1] == addresses[2]


def test_the_arena_neither_overlaps_nor_leaks():
    arena, random, live = Arena(), np.random.default_rng(0), {}
    start = arena.empty((1 << 16,), torch.int32).data_ptr()
    for number in range(300):
        live[number] = arena.empty((3, int(random.integers(6000, 60000))), torch.int32).fill_(number)[1:]
        if len(live) > 12:
            assert (live.pop(victim := int(random.choice(list(live)))) == victim).all()
    assert max(each.data_ptr() for each in live.values()) - start < 24 * 3 * 60000 * 4
    live.clear()
    assert arena.empty((1 << 22,), torch.int32).data_ptr() == start


@pytest.mark.parametrize("device", ["emulator", "cuda"])
def test_gpu_kernels(dense, module, monkeypatch, device):
    """The emulator runs them on host tensors, since PyTorch's own CUDA needs a real driver."""
    if device == "emulator":
        ctypes.CDLL(EMULATOR)
        monkeypatch.setenv("MOD_PTXAS", "")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        device = "cpu"
    elif not Path("/dev/nvidiactl").exists() or not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    on_gpu = Module(dense, routing=ROUTING, select="topk", target="sm_80").to(device)
    compute_loss(on_gpu, {name: each.to(device) for name, each in FEED.items()}).backward()
    on_gpu.synchronize()
    compute_loss(module).backward()
    assert_same_gradients(dict(on_gpu.cpu().named_parameters()), dict(module.named_parameters()))
