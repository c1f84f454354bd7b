"""Files that a release wrote must open in every later one, so nothing in Inputs/v* is ever regenerated."""

from pathlib import Path

import pytest

import mod_mlir
from harness import assert_close, run_onnxruntime
from mod_mlir._tools import run_tool
from transformer import make_inputs

STORED = sorted(path for path in Path(__file__).parent.glob("Inputs/v*/*") if path.suffix in (".onnx", ".mlir"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_model(path, tmp_path):
    run_tool("mod-compile", path, "-o", tmp_path / "model.so")
    feed = make_inputs([20, 20])
    expected = run_onnxruntime(path.with_suffix(".onnx"), feed)["output"]
    assert_close(mod_mlir.load(tmp_path / "model.so")(**feed)["output"], expected)
