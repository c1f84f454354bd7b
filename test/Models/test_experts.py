"""Mixtures of experts, in the two forms that transformers exports."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from harness import assert_close, build, count_work, rewrite, run_onnxruntime
from transformer import Config, Transformer, make_inputs, write

EXPERTS, ACTIVE = 3, 2
CONFIG = Config("llama", layers=1, heads=2, head_size=10, hidden=37)


def look_up(g, x, gates, experts, up, down):
    """Each of a token's choices is a row, which takes its own copy of the matrices."""
    rows, experts = g.Reshape(g.Tile(x, [1, ACTIVE]), [-1, CONFIG.width, 1]), g.Reshape(experts, [-1])
    hidden = g.Tanh(g.MatMul(g.Gather(up.mT, experts), rows))
    y = g.Reshape(g.MatMul(g.Reshape(hidden, [0, 1, -1]), g.Gather(down, experts)), [-1, ACTIVE, CONFIG.width])
    return g.ReduceSum(g.Mul(y, g.Unsqueeze(gates, [2])), [1], keepdims=0)


def loop(g, x, gates, experts, up, down):
    """Each expert finds its tokens by NonZero."""
    y = zeros = g.ConstantOfShape(g.Shape(x))
    for expert in range(EXPERTS):
        found = g.NonZero(g.Transpose(g.Equal(experts, expert)))
        choices, tokens = g.Gather(found, 0), g.Gather(found, 1)
        own = g.MatMul(g.Tanh(g.MatMul(g.Gather(x, tokens), up[expert])), down[expert])
        own = g.Mul(own, g.Gather(g.Reshape(gates, [-1, 1]), g.Add(choices, g.Mul(tokens, ACTIVE))))
        y = g.Add(y, g.ScatterElements(zeros, g.Expand(g.Unsqueeze(tokens, [1]), g.Shape(own)), own))
    return y


@pytest.fixture(params=[look_up, loop])
def path(request, tmp_path):
    class Mixture(Transformer):
        def mlp(self, x):
            g, rows = self.g, self.g.Reshape(x, [-1, CONFIG.width])
            gates = g.TopK(g.Softmax(g.linear(rows, CONFIG.width, EXPERTS)), [ACTIVE])
            g.nodes[-1].output.append("experts")
            up, down = 0.2 * g.random.standard_normal((2, EXPERTS, CONFIG.width, CONFIG.hidden))
            return g.Reshape(request.param(g, rows, gates, "experts", up, down.mT), g.Shape(x))

    return write(CONFIG, tmp_path / "dense.onnx", Mixture)


def test_each_expert_takes_its_own_tokens(path):
    model = build(path)
    for feed in (make_inputs([1]), make_inputs([67, 30, 5])):
        expected, real = run_onnxruntime(path, feed)["output"], feed["attention_mask"] == 1
        assert_close(model(**feed)["output"], expected, real)
    assert_close(run_onnxruntime(rewrite(path, "exported.onnx"), feed)["output"], expected, real)
    work = count_work(model.profile(**feed), "matmul")
    assert work == real.size * CONFIG.width * (4 * CONFIG.width + EXPERTS + ACTIVE * 2 * CONFIG.hidden)


def test_experts_inside_a_routed_block(path):
    routed = rewrite(path, "routed.onnx", "--mod-convert=blocks=0 select=threshold keys=routed", "--mod-expose")
    model, feed = build(routed), make_inputs([67, 30, 5])
    got = model(**feed)
    assert_close(got["output"], run_onnxruntime(routed, feed)["output"], feed["attention_mask"] == 1)
    work = count_work(model.profile(**feed), "matmul")
    selected = (got["mod.rows.0"] >= 0).sum()
    assert work == selected * CONFIG.width * (4 * CONFIG.width + EXPERTS + ACTIVE * 2 * CONFIG.hidden)


def test_the_experts_gradients(path):
    model, feed = onnx.load(path), make_inputs([9, 4])
    weights = [w for w in model.graph.initializer if w.data_type == TensorProto.FLOAT and CONFIG.hidden in w.dims]
    seed = np.random.default_rng(0).standard_normal((2, 9, CONFIG.width), "f4")
    flag = f"--mod-grad=wrt={','.join(w.name for w in weights)}"
    got = build(rewrite(path, "gradient.mlir", flag))(**feed, **{"output.grad": seed})
    for weight in weights:
        value, losses = onnx.numpy_helper.to_array(weight), []
        step = 1e-3 * np.random.default_rng(1).standard_normal(value.shape, "f4")
        for moved in (value + step, value - step, value):
            weight.CopyFrom(onnx.numpy_helper.from_array(moved, weight.name))
            losses.append((run_onnxruntime(model.SerializeToString(), feed)["output"].astype("f8") * seed).sum())
        terms = got[f"{weight.name}.grad"] * step
        assert abs((losses[0] - losses[1]) / 2 - terms.sum()) < 0.02 * np.linalg.norm(terms)
