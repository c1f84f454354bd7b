"""Models as ONNX Runtime's own tools quantise them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

import mod_mlir
from harness import assert_close, assert_refused, build, draw, rewrite, run_in_steps, run_onnxruntime, write_text_model
from transformer import Config, make_inputs, write

CONFIG = Config(layers=2, heads=4, head_size=32, hidden=328, positions=64)
FEED = make_inputs([37, 5])
REAL = FEED["attention_mask"] == 1

pytestmark = pytest.mark.filterwarnings("ignore:.*scaled per token")


def dynamically(**options):
    return lambda source, target: quantization.quantize_dynamic(source, target, **options)


def statically(source, target):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, target, Reader(), per_channel=True, op_types_to_quantize=["MatMul"])


def in_blocks(opset=20, **options):
    def quantize(source, target):
        model = onnx.load(source)
        model.opset_import[0].version, model.ir_version = opset, 10
        quantizer = MatMulNBitsQuantizer(model, algo_config=DefaultWeightOnlyQuantConfig(**options))
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


# Whether activations are quantised in the file, the bits of its weights, and how it is made.
KINDS = {
    "dynamic": (True, 8, dynamically(per_channel=True)),
    "unsigned": (True, 8, dynamically(weight_type=quantization.QuantType.QUInt8)),
    "qdq": (True, 8, statically),
    "nbits": (False, 4, in_blocks(21, block_size=32, op_types_to_quantize=("MatMul", "Gather"))),
    "nbits8": (False, 8, in_blocks(block_size=64, bits=8, is_symmetric=True)),
    "qdq4": (False, 4, in_blocks(21, block_size=32, is_symmetric=True, quant_format=quantization.QuantFormat.QDQ)),
}


def run_unfused(path):
    """ONNX Runtime would quantise the activations of some products that the file leaves as floats."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, FEED)[0]


def measure_error(got, expected):
    return np.linalg.norm((got - expected)[REAL]) / np.linalg.norm(expected[REAL])


@pytest.mark.parametrize("kind", KINDS)
def test_import_convert_export_and_compile(kind, tmp_path):
    rounds_activations, bits, quantize = KINDS[kind]
    dense, path = write(CONFIG, tmp_path / "dense.onnx"), tmp_path / "quantized.onnx"
    quantize(dense, path)
    with warnings.catch_warnings(record=True, action="always", category=mod_mlir.CompilerWarning) as caught:
        exact = build(path, "--precision=f32")(**FEED)["output"]
    assert any("scaled per token" in str(each.message) for each in caught) == rounds_activations
    theirs, ours = run_unfused(path), build(path)(**FEED)["output"]
    if rounds_activations:
        original = run_onnxruntime(dense, FEED)["output"]
        assert measure_error(exact, original) < measure_error(ours, original) < measure_error(theirs, original)
    else:
        assert_close(exact, theirs, REAL)
        assert_close(ours, theirs, REAL)
        assert measure_error(build(path, "--precision=int8")(**FEED)["output"], exact) < 0.03

    # At full capacity the routed model is the dense one.
    routed = rewrite(path, "routed.onnx", "--mod-convert=blocks=all capacity=1")
    assert_close(build(routed, "--precision=f32")(**FEED)["output"], exact, REAL)
    assert measure_error(run_onnxruntime(routed, FEED)["output"], exact) < 0.08
    if not rounds_activations:
        assert_close(run_onnxruntime(routed, FEED)["output"], exact, REAL)
        assert_close(build(routed)(**FEED)["output"], exact, REAL)
    in_bytes = build(routed) if rounds_activations else build(routed, "--precision=int8")
    assert measure_error(in_bytes(**FEED)["output"], exact) < 0.04
    matrices = CONFIG.layers * CONFIG.width * (4 * CONFIG.width + 2 * CONFIG.hidden)
    for file in (routed, tmp_path / "routed.so.weights"):
        assert file.stat().st_size < dense.stat().st_size - matrices * (4 - 2 * bits / 8)


def test_codes_that_are_outputs_are_exact(tmp_path):
    text = """main (float[N, 5] x) => (uint8[N, 5] codes, int8[N, 5] fixed, int32[N, 3] sums)
        <float[5] scales = {0.1, 0.02, 0.3, 0.01, 1}, int8[5] zeros = {0, 3, -9, 100, 0}, int8 zero = {-4}> {
        codes, scale, middle = DynamicQuantizeLinear(x)
        fixed = QuantizeLinear(x, scales, zeros)
        sums = MatMulInteger(codes, w, middle, zero)
    }"""
    random = np.random.default_rng(0)
    path = write_text_model(tmp_path / "model.onnx", text, weights={"w": random.integers(-60, 60, (5, 3), np.int8)})
    feed = {"x": random.standard_normal((19, 5), "f4")}
    expected = run_onnxruntime(path, feed)
    for got in (build(path)(**feed), run_onnxruntime(rewrite(path, "exported.onnx"), feed)):
        for name in expected:
            assert_close(got[name], expected[name])


@pytest.mark.parametrize(
    ("scale", "zero"),
    [(6 / 255, np.int8(-128)), (0.01, np.uint8(200)), (1e-4, np.uint16(40000)), ([0.01, 0.03], np.int8([5, -128]))],
)
def test_a_dropped_pair_keeps_its_clamp(scale, zero, tmp_path):
    text = "main (float[N, 2] x) => (y) { q = QuantizeLinear(x, s, z) \n y = DequantizeLinear(q, s, z) }"
    path = write_text_model(tmp_path / "m.onnx", text, 21, {"s": np.array(scale, "f4"), "z": np.array(zero)})
    feed = {"x": 5 * draw(99, 2)}
    expected = run_onnxruntime(path, feed)["y"]
    for got in (build(path)(**feed), run_onnxruntime(rewrite(path, "exported.onnx"), feed)):
        np.testing.assert_allclose(got["y"], expected, rtol=0, atol=0.51 * np.max(scale))


def test_routing_drops_a_clamp_on_probabilities(tmp_path):
    dense = write(Config("bert", layers=1), tmp_path / "dense.onnx")
    statically(dense, path := tmp_path / "quantized.onnx")
    assert "nn.attention" not in rewrite(path, "quantized.mlir").read_text()
    with pytest.warns(mod_mlir.CompilerWarning, match="dropped the clamp"):
        routed = rewrite(path, "routed.onnx", "--mod-convert=blocks=all capacity=1")
    assert measure_error(run_onnxruntime(routed, FEED)["output"], run_unfused(path)) < 0.08


def test_a_decoder_with_clamped_scores_decodes(tmp_path):
    statically(write(CONFIG, tmp_path / "dense.onnx"), path := tmp_path / "quantized.onnx")
    feed = make_inputs([21])
    whole = build(path, "--precision=f32")(**feed)["output"]
    decoder = build(rewrite(path, "decoder.mlir"), "--precision=f32", "--decode")
    for step in (1, 8):
        assert_close(run_in_steps(decoder, feed, step), whole)


def test_clamped_scores_are_still_attention(tmp_path):
    text = """main (float[B, 2, S, 8] x) => (y) {
        k = Transpose<perm = [0, 1, 3, 2]>(x) \n scores = MatMul(x, k)
        q = QuantizeLinear(scores, s, z) \n d = DequantizeLinear(q, s, z) \n p = Softmax(d) \n y = MatMul(p, x) }"""
    path = write_text_model(tmp_path / "m.onnx", text, 21, {"s": np.array(1e-4, "f4"), "z": np.array(0, "i2")})
    feed = {"x": draw(3, 2, 19, 8)}
    assert "nn.attention" in rewrite(path, "m.mlir").read_text()
    assert_close(build(path)(**feed)["y"], run_onnxruntime(path, feed)["y"], tolerance=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_fractional_zero_points(bits, tmp_path):
    random, depth, middle = np.random.default_rng(0), 40, 2 ** (bits - 1)
    codes, scales, zeros = random.integers(0, 2 * middle, (5, 3, 16), np.uint8), draw(5, 3), middle + 3 * draw(5, 3, 1)
    packed = codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes
    text = f"""main (float[N, {depth}] x) => (y) {{
        y = com.microsoft.MatMulNBits<K = {depth}, N = 5, bits = {bits}, block_size = 16>(x, w, s, z) }}"""
    path = write_text_model(tmp_path / "m.onnx", text, weights={"w": packed, "s": scales, "z": zeros[..., 0]})
    x = draw(7, depth)
    expected = x @ ((codes - zeros) * scales[..., None]).reshape(5, -1)[:, :depth].T
    for each in (path, rewrite(path, "exported.onnx")):
        assert_close(build(each, "--precision=f32")(x=x)["y"], expected)
    assert_close(build(path)(x=x)["y"], expected, tolerance=0.02)


def test_a_quantised_convolution(tmp_path):
    random = np.random.default_rng(0)
    text = "main (float[N, 3, 8, 8] x) => (float[N, 5, 2, 2] y) { y = Conv<strides = [4, 4]>(x, w) }"
    dense = write_text_model(tmp_path / "dense.onnx", text, weights={"w": random.standard_normal((5, 3, 4, 4), "f4")})
    quantization.quantize_dynamic(dense, path := tmp_path / "quantized.onnx", weight_type=quantization.QuantType.QUInt8)
    feed = {"x": random.standard_normal((2, 3, 8, 8), "f4")}
    assert_close(build(path)(**feed)["y"], run_onnxruntime(dense, feed)["y"], tolerance=0.02)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16, bits = 3>(x, w, s)", "only 4 or 8"),
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 12>(x, w, s)", "a power of two"),
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16>(x, w, x)", "to be weights"),
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16>(x, w, s, x)", "zero points that are weights"),
        ("com.microsoft.MatMulNBits<K = 16, N = 2, block_size = 16>(x, w, s, words)", "has 16 unsigned bits"),
        ("QuantizeLinear<output_dtype = 4, axis = 0>(x, s)", "output 'y' has 16 unsigned bits"),
        ("com.microsoft.GatherBlockQuantized<gather_axis = 1>(w, w, s)", "whose rows are gathered"),
        ("DequantizeLinear<axis = 1>(w, s)", "does not suit axis 1"),
        ("DequantizeLinear<axis = 0>(x, s)", "expected integer codes"),
        ("Identity(nibbles)", "has 4 bits, which can only be dequantised"),
    ],
)
def test_refusals(node, message, tmp_path):
    weights = {"w": np.zeros((2, 8), np.uint8), "s": np.ones(2, "f4"), "words": np.ones(2, "u2")}
    path = write_text_model(
        tmp_path / "a.onnx", f"main (float[2, 16] x) => (float[2, 2] y) {{ y = {node} }}", 21, weights
    )
    model = onnx.load(path)
    model.graph.initializer.append(onnx.helper.make_tensor("nibbles", onnx.TensorProto.INT4, [3], [1, -2, 3]))
    onnx.save(model, path)
    assert_refused(f"mod-opt {path}", message)
