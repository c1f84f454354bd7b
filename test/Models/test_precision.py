"""Products in bf16 and int8 on the CPU, against the same roundings in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from harness import (
    CPUS,
    TOLERANCE,
    assert_close,
    assert_refused,
    build,
    rewrite,
    run_in_steps,
    run_onnxruntime,
    write_text_model,
)
from mod_mlir._tools import run_tool
from transformer import Config, make_inputs, write

# Less than a word; several groups, the last of them short; too deep for one chunk.
DEPTHS = [3, 601, 3700]


def round_to_bytes(x):
    """Along the last axis, in equal groups of at most 256."""
    count = -(-x.shape[-1] // 256)
    size, parts = 16 * -(-x.shape[-1] // (16 * count)), []
    for part in np.split(x, range(size, x.shape[-1], size), -1):
        scale = np.abs(part).max(-1, keepdims=True) / np.float32(127)
        parts.append(np.rint(part / scale) * scale.astype("f8"))
    return np.concatenate(parts, -1)


def draw(random, precision, *shape):
    """For int8, no element is near half way between two codes, whatever its group's largest."""
    if precision == "bf16":
        return random.standard_normal(shape, "f4")
    x = random.integers(-126, 127, shape) + random.uniform(-0.4, 0.4, shape)
    x[..., ::16] = 127
    return (x * random.uniform(0.01, 2, (*shape[:-1], 1))).astype("f4")


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_products(precision, cpu, tmp_path):
    random = np.random.default_rng(0)
    weights = {f"w{depth}": draw(random, precision, 53, depth).T.copy() for depth in DEPTHS}
    inputs, outputs = (
        ", ".join(f"float[N, {size or d}] {name}{d}" for d in DEPTHS) for name, size in (("x", 0), ("y", 53))
    )
    nodes = "\n".join(f"y{depth} = MatMul(x{depth}, w{depth})" for depth in DEPTHS)
    path = write_text_model(tmp_path / "model.onnx", f"main ({inputs}) => ({outputs}) {{ {nodes} }}", weights=weights)
    model = build(path, f"--precision={precision}", f"--cpu={cpu}")
    rounded = round_to_bytes if precision == "int8" else lambda x: x.astype(ml_dtypes.bfloat16).astype("f8")
    for rows in (1, 13, 139):
        feed = {f"x{depth}": draw(random, precision, rows, depth) for depth in DEPTHS}
        got = model(**feed)
        for depth in DEPTHS:
            expected = rounded(feed[f"x{depth}"]) @ rounded(weights[f"w{depth}"].T).T
            assert_close(got[f"y{depth}"], expected.astype("f4"))

    feed["x601"][0], feed["x601"][1, 600] = 0, np.nan
    first, second, *rest = model(**feed)["y601"]
    assert not first.any()
    assert np.isnan(second).all()
    np.testing.assert_array_equal(rest, got["y601"][2:])


@pytest.mark.parametrize(("precision", "error"), [("bf16", 2e-2), ("int8", 4e-2)])
def test_a_routed_model_and_its_steps(precision, error, tmp_path):
    dense = write(Config("llama", layers=1, hidden=300), tmp_path / "dense.onnx")
    path, feed = rewrite(dense, "routed.onnx", "--mod-convert=blocks=0 select=threshold"), make_inputs([40, 7])
    model, real = build(path, f"--precision={precision}", "--decode"), feed["attention_mask"] == 1
    got, expected = model(**feed)["output"], run_onnxruntime(path, feed)["output"]
    assert_close(got, expected, real, error)
    assert np.abs(got - expected)[real].max() > 10 * TOLERANCE
    assert_close(run_in_steps(model, feed, 1), expected, real, error)


def test_only_low_precision_needs_the_extensions(tmp_path):
    path = write(Config(layers=1), tmp_path / "dense.onnx")
    for precision, instruction in (("f32", "vfmadd"), ("bf16", "vdpbf16ps"), ("int8", "vpdpbusd")):
        code = run_tool("mod-compile", path, "--cpu=znver4", f"--precision={precision}", "--emit=llvm")
        assert ("+avx512" in code) == (precision != "f32")
        assert instruction in run_tool("mod-compile", path, "--cpu=znver4", f"--precision={precision}", "--emit=asm")
    assert_refused(f"mod-compile {path} --precision=f16 --emit=nn", "in f32, bf16 or int8")
    assert_refused(f"mod-compile {path} --precision=int8 --target=sm_80 --emit=nn", "int8 needs --target=cpu")
    assert_refused(f"mod-compile {path} --precision=int8 --train=* --emit=nn", "too coarse for gradients")


def test_a_norms_outliers_stay_f32(tmp_path):
    random, text = np.random.default_rng(0), "y = LayerNormalization(x, scale)\n z = MatMul(y, w)"
    weights = {"scale": np.ones(70, "f4"), "w": random.standard_normal((70, 51), "f4")}
    weights["scale"][[3, 69]] = 300
    path = write_text_model(tmp_path / "a.onnx", f"main (float[N, 70] x) => (float[N, 51] z) {{ {text} }}", 20, weights)
    feed = {"x": random.standard_normal((13, 70), "f4")}
    assert_close(build(path, "--precision=int8")(**feed)["z"], run_onnxruntime(path, feed)["z"], tolerance=3e-4)


@pytest.mark.parametrize(("key_size", "value_size"), [(1, 1), (21, 33), (64, 64)])
def test_attention_in_bf16(key_size, value_size, tmp_path):
    """The operands are bf16 already, so only the weights are rounded, each by at most 2^-8 of itself."""
    text = f"""main (float[B, 4, S, {key_size}] q, float[B, 2, T, {key_size}] k, float[B, 2, T, {value_size}] v,
                     bool[B, 1, S, T] mask) => (y) {{ y = Attention(q, k, v, mask) }}"""
    model = build(write_text_model(tmp_path / "m.onnx", text, opset=23), "--precision=bf16")
    random = np.random.default_rng(0)
    for queries, keys in [(1, 1), (7, 65), (64, 128), (150, 203)]:
        shapes = (2, 4, queries, key_size), (2, 2, keys, key_size), (2, 2, keys, value_size)
        q, k, v = (random.standard_normal(shape).astype(ml_dtypes.bfloat16).astype("f4") for shape in shapes)
        mask = np.stack([np.tri(queries, keys, dtype=bool), random.random((queries, keys)) > 0.5])[:, None]
        mask[1, 0, 0] = False
        weights = np.exp(q.astype("f8") @ k.repeat(2, 1).swapaxes(2, 3) / key_size**0.5) * mask
        weights /= weights.sum(-1, keepdims=True).clip(1e-30)
        error = np.abs(model(q=q, k=k, v=v, mask=mask)["y"] - weights @ v.repeat(2, 1))
        assert (error <= (2**-8 + TOLERANCE) * (weights @ np.abs(v).repeat(2, 1))).all()
