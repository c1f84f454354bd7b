"""The rules of --mod-grad against finite differences, and its CPU kernels against NumPy in double precision."""

import re

import numpy as np
import pytest

from harness import CPUS, assert_close, build, rewrite, run_onnxruntime, write_text_model
from op_cases import CASES, SIZES, Case

RULES = """Neg Abs Exp Tanh Erf Sigmoid Relu Gelu Gelu-tanh Mish Softmax LogSoftmax LpNormalization Transpose
    Sub Mul Min Max ReduceMean ReduceMax ReduceL2 Slice Slice-back Concat Tile Pad-reflect Gather GatherElements
    ScatterND CumSum Gemm MatMul-batched MatMul-vectors Conv Conv-groups AveragePool LayerNormalization RMSNormalization
    GroupNormalization Attention-softcap Attention-cache"""
DIFFERENTIABLE = {
    **{name: CASES[name] for name in RULES.split()},
    "Pow": Case("float[B,S] x, float[S] b", "s = Sigmoid(x); y = Pow(s, b); l = Log(s); z = Div(l, s)"),
    "Sin-Cos": Case("float[S,7] x, float[7,5] m", "p = MatMul(x, m); y = Sin(p); z = Cos(p)"),
    "RoPE": Case("float[B,4,S,8] x, float[30,4] table, int64[B,S] n", "y = RotaryEmbedding(x, table, table, n)", 23),
    "Silu-Floor": Case("float[B,S] x", "s = Sigmoid(x); y = Mul(x, s); f = Floor(s); z = Add(f, x)"),
    "Attention-learned-bias": Case(
        "float[B,4,S,8] q, float[B,2,T,8] k, float[7,4] t, int64[S,T] i",
        "g = Gather(t, i); m = Transpose<perm=[2,0,1]>(g); y = Attention(q, k, k, m)",
        23,
    ),
}


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f4")


def differentiate(path, *flags, options="train", **more):
    """Under `train`, parameters are inputs."""
    return build(rewrite(path, "gradient.mlir", f"--mod-grad={options}"), *flags, **more)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_rule(name, tmp_path):
    # Every float input but RoPE's table becomes a weight, and every size static.
    case = DIFFERENTIABLE[name]
    floats = [tensor for kind, _, tensor in case.parse_inputs() if kind == "float" and tensor != "table"]
    text = re.sub(rf"\b({'|'.join(floats)})\b", r"w\1", f"{case.inputs}|{case.body}")
    inputs, body = text.split("|")
    case = Case(re.sub(r"\b[BSTHW]\b", lambda size: str(SIZES[size[0]]), inputs), body, case.opset)
    feed = case.write(tmp_path / "model.onnx")
    outputs = run_onnxruntime(tmp_path / "model.onnx", feed)
    seeds = {f"{output}.grad": draw(*value.shape, seed=1) for output, value in outputs.items()}

    model = differentiate(tmp_path / "model.onnx", options="train wrt=w*")
    weights = {name: value for name, value in case.make_feed().items() if name not in feed}
    got = model(**feed, **weights, **seeds)

    def loss(moved):
        result = model(**feed, **(weights | moved), **seeds)
        return sum((result[output].astype("f8") * seeds[f"{output}.grad"]).sum() for output in outputs)

    for output, expected in outputs.items():
        assert_close(got[output], expected)
    for weight, value in weights.items():
        gradient, step = got[f"{weight}.grad"], 1e-3 * draw(*value.shape, seed=2)
        change = (loss({weight: value + step}) - loss({weight: value - step})) / 2
        # A wrong rule is out by about the norm of the terms, and f32's differences by a hundredth of that.
        assert abs(change - (gradient * step).sum()) < 0.02 * np.linalg.norm(gradient * step)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("width", "hidden"), [(3, 2), (131, 49), (96, 912)])
def test_products(cpu, width, hidden, tmp_path):
    """A trained matrix meets rows as it is and transposed, and its gradient is a sum of outer products."""
    weights = {"w": draw(width, hidden), "bias": draw(hidden), "v": draw(width, hidden, seed=1)}
    text = f"""main (float[B, S, {width}] x) => (y) {{
        p = MatMul(x, w) \n h = Add(p, bias) \n t = Transpose(v) \n y = MatMul(h, t) }}"""
    model = differentiate(write_text_model(tmp_path / "m.onnx", text, weights=weights), f"--cpu={cpu}")
    for batch, length in [(1, 0), (1, 1), (3, 7), (2, 203)]:
        x, seed = draw(batch, length, width), draw(batch, length, width, seed=1)
        got = model(x=x, **weights, **{"y.grad": seed})
        x, seed = (array.reshape(-1, width).astype("f8") for array in (x, seed))
        h, pulled = x @ weights["w"] + weights["bias"], seed @ weights["v"]
        expected = {"y": h @ weights["v"].T, "w.grad": x.T @ pulled, "bias.grad": pulled.sum(0), "v.grad": seed.T @ h}
        for name, value in expected.items():
            assert_close(got[name], value.astype("f4").reshape(got[name].shape))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("queries", "keys", "key_size", "value_size"), [(1, 2, 1, 1), (7, 65, 20, 33), (150, 203, 80, 64)]
)
def test_attention(cpu, queries, keys, key_size, value_size, tmp_path):
    q, k, v = draw(2, 6, queries, key_size), draw(2, 2, keys, key_size), draw(2, 2, keys, value_size, seed=1)
    weights, seed = {"q": q, "k": k, "v": v}, draw(2, 6, queries, value_size, seed=2)
    text = f"main (bool[2, 1, {queries}, {keys}] mask) => (y) {{ y = Attention(q, k, v, mask) }}"
    model = differentiate(write_text_model(tmp_path / "m.onnx", text, 23, weights), f"--cpu={cpu}")
    mask = np.stack([np.tri(queries, keys, 1, dtype=bool), draw(queries, keys) > 0])[:, None]
    mask[1, 0, 0] = False
    got = model(mask=mask, **weights, **{"y.grad": seed})

    q, k, v = q.astype("f8") / key_size**0.5, k.repeat(3, 1), v.repeat(3, 1)
    p = np.exp(q @ k.mT) * mask
    p /= p.sum(-1, keepdims=True).clip(1e-30)
    pull = p * (seed @ v.mT - (seed * (p @ v)).sum(-1, keepdims=True))
    assert_close(got["q.grad"], (pull @ k / key_size**0.5).astype("f4"))
    for name, by_head in [("k.grad", pull.mT @ q), ("v.grad", p.mT @ seed)]:
        assert_close(got[name], by_head.reshape(2, 2, 3, keys, -1).sum(2).astype("f4"))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("width", [5, 96, 1031])
def test_embedding_and_norm(cpu, width, tmp_path):
    weights = {"table": draw(11, width), "scale": draw(width)}
    text = "main (int64[B, S] ids) => (y) { x = Gather(table, ids) \n y = LayerNormalization(x, scale) }"
    path = write_text_model(tmp_path / "m.onnx", text, weights=weights)
    model, alone = (differentiate(path, f"--cpu={cpu}", threads=threads) for threads in (2, 1))
    for shape in [(1, 1), (3, 67)]:
        ids, seed = np.random.default_rng(0).integers(-11, 11, shape), draw(*shape, width)
        got = model(ids=ids, **weights, **{"y.grad": seed})
        x = weights["table"][ids].astype("f8")
        deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        normal, g = (x - x.mean(-1, keepdims=True)) / deviation, seed * weights["scale"]
        rows = (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)) / deviation
        table = np.zeros((11, width))
        np.add.at(table, ids, rows)
        assert_close(got["table.grad"], table.astype("f4"))
        assert_close(got["scale.grad"], (seed * normal).sum((0, 1)).astype("f4"))
        np.testing.assert_equal(alone(ids=ids, **weights, **{"y.grad": seed}), got)
