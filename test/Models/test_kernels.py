"""The CPU's kernels against NumPy in double precision, at sizes around their tiles."""

import math

import numpy as np
import pytest

from harness import CPUS, assert_close, build, draw, write_text_model

pytestmark = pytest.mark.parametrize("cpu", CPUS)


@pytest.mark.parametrize(("depth", "columns"), [(3, 2), (49, 47), (773, 97), (899, 50), (1601, 16 * 48 * 2 + 5)])
def test_matmul_of_weights(cpu, depth, columns, tmp_path):
    w, bias = draw(depth, columns), draw(columns)
    text = f"main (float[M, {depth}] x) => (y) {{ p = MatMul(x, w) \n y = Add(p, bias) }}"
    model = build(write_text_model(tmp_path / "m.onnx", text, weights={"w": w, "bias": bias}), f"--cpu={cpu}")
    for rows in (0, 1, 7, 9, 129, 261):
        x = draw(rows, depth)
        assert_close(model(x=x)["y"], (x.astype("f8") @ w + bias).astype("f4"))


def test_gelu(cpu, tmp_path):
    model = build(write_text_model(tmp_path / "m.onnx", "main (float[N] x) => (y) { y = Gelu(x) }"), f"--cpu={cpu}")
    x = np.float32([*np.linspace(-8, 8, 4001), -1e30, -1e-20, 1e30])
    exact = np.array([math.erfc(-each / 2**0.5) / 2 for each in x.tolist()])
    assert (np.abs(model(x=x)["y"] - exact * x) <= 3e-7 * np.abs(x)).all()
    assert model(x=x)["y"][-3] == 0
    assert np.isnan(model(x=np.float32([np.nan]))["y"]).all()


def test_matmul_of_inputs(cpu, tmp_path):
    text = "main (float[B, M, K] a, float[B, K, N] b) => (y) { y = MatMul(a, b) }"
    model = build(write_text_model(tmp_path / "m.onnx", text), f"--cpu={cpu}")
    for batch, rows, depth, columns in [(1, 1, 1, 1), (2, 5, 0, 3), (3, 130, 17, 49), (2, 9, 1543, 801)]:
        a, b = draw(batch, rows, depth), draw(batch, depth, columns)
        assert_close(model(a=a, b=b)["y"], (a.astype("f8") @ b).astype("f4"))


@pytest.mark.parametrize(("key_size", "value_size"), [(1, 1), (20, 33), (64, 64), (256, 128)])
def test_attention(cpu, key_size, value_size, tmp_path):
    text = f"""main (float[B, 6, S, {key_size}] q, float[B, 2, T, {key_size}] k, float[B, 2, T, {value_size}] v,
                     bool[B, 1, S, T] mask) => (y) {{ y = Attention(q, k, v, mask) }}"""
    model = build(write_text_model(tmp_path / "m.onnx", text, opset=23), f"--cpu={cpu}")
    for queries, keys in [(1, 1), (7, 65), (64, 128), (150, 203)]:
        q, k, v = draw(2, 6, queries, key_size), draw(2, 2, keys, key_size), draw(2, 2, keys, value_size)
        # One sequence has hidden, visible and mixed tiles; the other has a query that sees nothing.
        mask = np.stack([np.tri(queries, keys, dtype=bool), draw(queries, keys) > 0])[:, None]
        mask[1, 0, 0] = False
        scores = q.astype("f8") @ k.repeat(3, 1).swapaxes(2, 3) / key_size**0.5
        weights = np.exp(scores) * mask
        expected = weights / weights.sum(-1, keepdims=True).clip(1e-30) @ v.repeat(3, 1)
        assert_close(model(q=q, k=k, v=v, mask=mask)["y"], expected.astype("f4"))


def test_rows(cpu, tmp_path):
    text = "main (float[M, N] x, float[N] s) => (y, z) { y = LayerNormalization(x, s) \n z = Softmax(x) }"
    model = build(write_text_model(tmp_path / "m.onnx", text), f"--cpu={cpu}")
    for rows, width in [(1, 1), (3, 15), (700, 17), (5, 1031)]:
        x, s = 10 * draw(rows, width) + 100, draw(width)
        got, x = model(x=x, s=s), x.astype("f8")
        centred, weights = x - x.mean(1, keepdims=True), np.exp(x - x.max(1, keepdims=True))
        assert_close(got["y"], (centred / np.sqrt(x.var(1, keepdims=True) + 1e-5) * s).astype("f4"))
        assert_close(got["z"], (weights / weights.sum(1, keepdims=True)).astype("f4"))


def test_large_angles(cpu, tmp_path):
    model = build(write_text_model(tmp_path / "m.onnx", "main (float[N] x) => (y) { y = Sin(x) }"), f"--cpu={cpu}")
    x = np.arange(0, 130_000, 997, dtype="f4")
    assert_close(model(x=x)["y"], np.sin(x.astype("f8")).astype("f4"))
