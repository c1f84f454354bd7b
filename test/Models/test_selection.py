"""mod.route on awkward scores, compiled and in ONNX Runtime."""

import numpy as np
import pytest

from harness import build, rewrite, run_onnxruntime
from reference import select

MODEL = """
!scores = tensor<?x?xf32, #nn.dims<B, S>>
!real = tensor<?x?xi1, #nn.dims<B, S>>
!rows = tensor<?x?xi64, #nn.dims<B, K>>
!counts = tensor<?xi64, #nn.dims<B>>
func.func @main(%scores: !scores, %real: !real) -> (!rows, !counts) {{
  %rows, %counts = mod.route {} %scores real %real
      {{block = 0, capacity = "{}", keep_first = {}, keep_last = {}}}
      : (!scores, !real) -> (!rows, !counts)
  return %rows, %counts : !rows, !counts
}}
"""
AWKWARD = np.array([np.nan, -np.inf, np.inf, -0.0, 0.0, 1, -1, 1e-45, 3e38], "f4")


def make_batch(length):
    random = np.random.default_rng(length)
    scores = [random.standard_normal(length), random.choice(AWKWARD, length), np.ones(length), np.arange(length)]
    real = [np.ones(length), random.random(length) < 0.7, np.zeros(length)]
    return np.repeat(scores, len(real), 0).astype("f4"), np.tile(real, (len(scores), 1)).astype(bool)


@pytest.mark.parametrize(
    ("mode", "capacity", "keep_first", "keep_last"),
    [
        ("topk", "0.29", 0, 0),
        ("topk", "0.3333333333333333", 1, 0),
        ("topk", "1/8", 5, 2),
        ("topk", "1", 0, 0),
        ("threshold", "0.5", 0, 3),
        ("threshold", "0.5", 2, 0),
    ],
)
def test_selection(mode, capacity, keep_first, keep_last, tmp_path):
    path = tmp_path / "route.mlir"
    path.write_text(MODEL.format(mode, capacity, keep_first, keep_last))
    exported = rewrite(path, "route.onnx")
    model = build(exported)
    for length in [*range(1, 9), 99, 100, 1000]:
        scores, real = make_batch(length)
        expected = [select(s, r, mode, capacity, keep_first, keep_last) for s, r in zip(scores, real, strict=True)]
        feed = {"input_0": scores, "input_1": real}
        for got in (model(**feed), run_onnxruntime(exported, feed)):
            assert [rows[:count].tolist() for rows, count in zip(*got.values(), strict=True)] == expected
        assert got["output_0"].shape[1] == max(1, *map(len, expected))
