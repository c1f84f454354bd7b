"""--mod-to-linalg under mlir-runner, against our kernels and ONNX Runtime."""

import numpy as np
import pytest

import upstream
from harness import assert_close, build, draw, rewrite, run_onnxruntime
from op_cases import CASES, Case, X
from reference import select
from test_selection import make_batch
from transformer import Config, make_inputs, write

CONFIGS = {
    "gpt2": Config("gpt2", layers=2, heads=3, head_size=5, hidden=19),
    "llama": Config("llama", layers=1, heads=4, groups=2, head_size=6, hidden=19, window=9),
    "bert": Config("bert", layers=1, heads=2, head_size=7, hidden=19),
}
FEEDS = [make_inputs([1]), make_inputs([7, 1, 4]), make_inputs([21, 33, 6], left=True)]


def assert_agree(path, feeds):
    model = build(path)
    for feed, got in zip(feeds, upstream.run(path, feeds), strict=True):
        expected, real = model(**feed), feed["attention_mask"] == 1
        assert got.keys() == expected.keys()
        for name, value in expected.items():
            assert_close(got[name], value, real if name == "output" else ...)


@pytest.mark.parametrize(
    ("style", "passes"),
    [
        ("gpt2", ["--mod-convert=preset=paper capacity=0.4"]),
        ("llama", ["--mod-convert=blocks=0 keys=router window=3 gate=sigmoid select=threshold keep-last=1"]),
        ("bert", ["--mod-add-experts=experts=2", "--mod-convert=blocks=0 select=predictor keep-first=0 gate=raw"]),
    ],
)
def test_routed_models(style, passes, tmp_path):
    assert_agree(rewrite(write(CONFIGS[style], tmp_path / "dense.onnx"), "routed.onnx", *passes), FEEDS)


def test_gradients_leave_out_unused_slots(tmp_path):
    passes = "--mod-convert=blocks=0 keys=routed gate=sigmoid", "--mod-grad"
    path = rewrite(write(CONFIGS["llama"], tmp_path / "dense.onnx"), "gradient.mlir", *passes)
    feed = make_inputs([11, 3, 6])
    seed = draw(3, 11, CONFIGS["llama"].width) * (feed["attention_mask"][..., None] == 1)
    assert_agree(path, [feed | {"output.grad": seed}])


UNARY = ["Neg", "Abs", "Floor", "Ceil", "Round", "Sin", "Cos", "Tanh", "Erf", "Relu", "Softmax", "Softplus"]
# What the models above do not reach.
OTHERS = """ReduceMin ReduceProd Pow Log-NaN integers logic Cast Cast-narrow float16 Reshape Slice-back Range
    GatherElements ScatterND CumSum TopK MatMul-vectors Conv-groups Attention-softcap"""
OPS = {name: CASES[name] for name in OTHERS.split()} | {
    "unary": Case(X, "".join(f"v{op} = {op}(x);" for op in UNARY) + f"y = Concat<axis=0>(v{', v'.join(UNARY)})")
}


@pytest.mark.parametrize("name", OPS)
def test_op(name, tmp_path):
    case, path = OPS[name], tmp_path / "model.onnx"
    feed = case.write(path)
    (got,) = upstream.run(path, [feed])
    for output, expected in run_onnxruntime(path, feed).items():
        assert_close(got[output], expected, tolerance=case.tolerance)


@pytest.mark.parametrize(("bits", "kind", "dtype"), [(4, "ui8", "u1"), (8, "i8", "i1")])
def test_quantised_weights(bits, kind, dtype, tmp_path):
    types = f"tensor<5x{bits}x{kind}>", "tensor<3x3xf32>", f"tensor<3x3x{kind}>"
    (path := tmp_path / "codes.mlir").write_text(f"""
        func.func @main(%codes: {types[0]}, %scales: {types[1]}, %zeros: {types[2]}) -> tensor<5x8xf32> {{
          %w = nn.dequantize %codes, %scales, %zeros {{bits = {bits}, block = array<i64: 2, 3>}}
              : ({", ".join(types)}) -> tensor<5x8xf32>
          return %w : tensor<5x8xf32>
        }}""")
    random = np.random.default_rng(0)
    inputs = random.integers(0, 256, (5, bits)).astype(dtype), draw(3, 3), random.integers(0, 16, (3, 3)).astype(dtype)
    feed = {f"input_{i}": array for i, array in enumerate(inputs)}
    assert_close(upstream.run(path, [feed])[0]["output_0"], build(path)(**feed)["output_0"])


ROUTE = """
!scores = tensor<?x?xf32, #nn.dims<B, S>>
!real = tensor<?x?xi1, #nn.dims<B, S>>
!rows = tensor<?x?xi64, #nn.dims<B, K>>
!counts = tensor<?xi64, #nn.dims<B>>
func.func @main(%scores: !scores, %real: !real, %earlier: !counts, %controls: tensor<2xf32>) -> (!rows, !counts) {{
  %rows, %counts = mod.route {} %scores real %real earlier %earlier controls %controls
      {{capacity = "0.29", keep_first = 3, keep_last = 1}}
      : (!scores, !real, !counts, tensor<2xf32>) -> (!rows, !counts)
  return %rows, %counts : !rows, !counts
}}
"""


@pytest.mark.parametrize("mode", ["topk", "threshold"])
def test_selection(mode, tmp_path):
    (path := tmp_path / "route.mlir").write_text(ROUTE.format(mode))
    runs = [(0, "1", 0), (1, "1", 0), (5, "1", 0), (100, "1", 0), (100, "0.07", 1), (37, "0", -1)]
    feeds = []
    for length, capacity, threshold in runs:
        scores, real = make_batch(length)
        inputs = scores, real, np.arange(len(real)) % 5, np.array([capacity, threshold], "f4")
        feeds.append({f"input_{i}": array for i, array in enumerate(inputs)})
    for (_, capacity, threshold), feed, got in zip(runs, feeds, upstream.run(path, feeds), strict=True):
        scores, real, earlier, _ = feed.values()
        scores = scores - threshold if mode == "threshold" else scores
        expected = [
            select(s, r, mode, min(capacity, "0.29", key=float), max(3 - e, 0), 1)
            for s, r, e in zip(scores, real, earlier, strict=True)
        ]
        slots = max(map(len, expected))
        assert got["output_0"].tolist() == [rows + [-1] * (slots - len(rows)) for rows in expected]
        assert got["output_1"].tolist() == list(map(len, expected))


def test_an_index_out_of_range_stops_the_run(tmp_path):
    path, feed = write(CONFIGS["bert"], tmp_path / "dense.onnx"), make_inputs([3])
    feed["input_ids"][0, 1] = Config.vocabulary
    with pytest.raises(RuntimeError, match="mlir-runner ended with status -6"):
        upstream.run(path, [feed])
