"""Products in bf16 and int8 on the CPU, against the same roundings in NumPy."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from harness import (
    BYTE_CPUS,
    CPUS,
    FEATURES,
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


def round_to_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype("f8")


def round_to_bytes(x, most=127):
    """Along the last axis, in equal groups of at most 256."""
    count = -(-x.shape[-1] // 256)
    size, parts = 16 * -(-x.shape[-1] // (16 * count)), []
    for part in np.split(x, range(size, x.shape[-1], size), -1):
        scale = np.abs(part).max(-1, keepdims=True) / np.float32(most)
        parts.append(np.rint(part / scale) * scale.astype("f8"))
    return np.concatenate(parts, -1)


def draw(random, precision, *shape, most=127):
    """For int8, no element is near half way between two codes, whatever its group's largest.

    Without VNNI the `most` is 126, for the sum of four neighbours. So the largest stands alone, and the rest are small.
    """
    if precision == "bf16":
        return random.standard_normal(shape, "f4")
    limit = 126 if most == 127 else 31
    x = random.integers(-limit, limit + 1, shape) + random.uniform(-0.4, 0.4, shape)
    x[..., ::16] = most
    x[..., 1::16] = x[..., 8::16] = x[..., 9::16] = 0 if most == 126 else -limit
    return (x * random.uniform(0.01, 2, (*shape[:-1], 1))).astype("f4")


@pytest.mark.parametrize(("precision", "cpu"), [*product(["bf16"], CPUS), *product(["int8"], BYTE_CPUS)])
def test_products(precision, cpu, tmp_path):
    random = np.random.default_rng(0)
    weights = {f"w{depth}": draw(random, precision, 53, depth).T.copy() for depth in DEPTHS}
    inputs, outputs = (
        ", ".join(f"float[N, {size or d}] {name}{d}" for d in DEPTHS) for name, size in (("x", 0), ("y", 53))
    )
    nodes = "\n".join(f"y{depth} = MatMul(x{depth}, w{depth})" for depth in DEPTHS)
    path = write_text_model(tmp_path / "model.onnx", f"main ({inputs}) => ({outputs}) {{ {nodes} }}", weights=weights)
    model = build(path, f"--precision={precision}", f"--cpu={cpu}")
    most = 126 if cpu.startswith("avx") else 127
    for rows in (1, 13, 18, 139):
        feed = {f"x{depth}": draw(random, precision, rows, depth, most=most) for depth in DEPTHS}
        got = model(**feed)
        for depth in DEPTHS:
            x, w = feed[f"x{depth}"], weights[f"w{depth}"]
            expected = round_to_bf16(x) @ round_to_bf16(w)
            if precision == "int8":
                expected = round_to_bytes(x, most) @ round_to_bytes(w.T).T
            assert_close(got[f"y{depth}"], expected.astype("f4"))

    feed["x601"][0], feed["x601"][1, 600] = 0, np.nan
    first, second, *rest = model(**feed)["y601"]
    assert not first.any()
    assert np.isnan(second).all()
    np.testing.assert_array_equal(rest, got["y601"][2:])


@pytest.mark.parametrize("cpu", BYTE_CPUS)
def test_the_largest_bytes_do_not_saturate(cpu, tmp_path):
    """Rows of equal sizes, with each pattern of signs among the neighbours that share a sum."""
    signs = np.array(list(product([-1, 0, 1], repeat=4)), "f4")
    x = np.tile(signs[:, [0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3]], 16)
    w = np.ascontiguousarray(x.T)
    path = write_text_model(tmp_path / "m.onnx", "main (float[N, 256] x) => (y) { y = MatMul(x, w) }", weights={"w": w})
    # At worst 31.5 is rounded to 32.
    assert_close(build(path, "--precision=int8", f"--cpu={cpu}")(x=x)["y"], x @ w, tolerance=1 / 62)


@pytest.mark.skipif("avx512_bf16" not in FEATURES, reason="elsewhere these products stay f32")
@pytest.mark.parametrize(("width", "hidden"), [(17, 18), (131, 49), (96, 1840)])
def test_trained_products_in_bf16(width, hidden, tmp_path):
    """A matrix as it is and transposed, and its gradient."""
    random = np.random.default_rng(0)
    w, v = (random.standard_normal(shape, "f4") for shape in [(width, hidden), (hidden, width)])
    text = f"main (float[N, {width}] x) => (y, z) {{ y = MatMul(x, w) \n t = Transpose(v) \n z = MatMul(x, t) }}"
    path = write_text_model(tmp_path / "m.onnx", text, weights={"w": w, "v": v})
    model = build(rewrite(path, "gradients.mlir", "--mod-grad=train"), "--precision=bf16")
    for rows in (0, 1, 7, 407):
        x, seed = (random.standard_normal((rows, size), "f4") for size in (width, hidden))
        got = model(x=x, w=w, v=v, **{"y.grad": seed, "z.grad": seed})
        x, seed = round_to_bf16(x), round_to_bf16(seed)
        expected = {"y": x @ round_to_bf16(w), "z": x @ round_to_bf16(v).T, "w.grad": x.T @ seed, "v.grad": seed.T @ x}
        for name, value in expected.items():
            assert_close(got[name], value.astype("f4"))


def test_embeddings_are_bytes_too(tmp_path):
    table, ids = draw(np.random.default_rng(0), "int8", 4000, 37), np.array([[0, -1, 77]])
    text = "main (int64[B, S] ids) => (y) { x = Gather(table, ids) \n y = Softmax(x) }"
    model = build(write_text_model(tmp_path / "m.onnx", text, weights={"table": table / 100}), "--precision=int8")
    weights = np.exp(round_to_bytes(table[ids]) / 100)
    assert_close(model(ids=ids)["y"], (weights / weights.sum(-1, keepdims=True)).astype("f4"))
    assert (tmp_path / "m.so.weights").stat().st_size < table.nbytes / 3


@pytest.mark.parametrize(("precision", "error"), [("bf16", 2e-2), ("int8", 4e-2)])
def test_a_routed_model_and_its_steps(precision, error, tmp_path):
    dense = write(Config("llama", layers=1, hidden=300), tmp_path / "dense.onnx")
    path, feed = rewrite(dense, "routed.onnx", "--mod-convert=blocks=0 select=threshold"), make_inputs([40, 7])
    model, real = build(path, f"--precision={precision}", "--decode"), feed["attention_mask"] == 1
    got, expected = model(**feed)["output"], run_onnxruntime(path, feed)["output"]
    assert_close(got, expected, real, error)
    assert np.abs(got - expected)[real].max() > 10 * TOLERANCE
    assert_close(run_in_steps(model, feed, 1), expected, real, error)


def test_the_cache_has_16_bits(tmp_path):
    def measure(precision):
        model = build(write(Config(layers=1), tmp_path / f"{precision}.onnx"), f"--precision={precision}", "--decode")
        model.append(**make_inputs([200]))
        return model.cache_bytes

    assert 2 * measure("bf16") == 2 * measure("int8") == measure("f32")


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
    for queries, keys in [(1, 1), (7, 65), (33, 25), (64, 128), (150, 203)]:
        shapes = (2, 4, queries, key_size), (2, 2, keys, key_size), (2, 2, keys, value_size)
        q, k, v = (random.standard_normal(shape).astype(ml_dtypes.bfloat16).astype("f4") for shape in shapes)
        mask = np.stack([np.tri(queries, keys, dtype=bool), random.random((queries, keys)) > 0.5])[:, None]
        mask[1, 0, 0] = False
        weights = np.exp(q.astype("f8") @ k.repeat(2, 1).swapaxes(2, 3) / key_size**0.5) * mask
        weights /= weights.sum(-1, keepdims=True).clip(1e-30)
        error = np.abs(model(q=q, k=k, v=v, mask=mask)["y"] - weights @ v.repeat(2, 1))
        assert (error <= (2**-8 + TOLERANCE) * (weights @ np.abs(v).repeat(2, 1))).all()
