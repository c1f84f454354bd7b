"""Every imported op, compiled and exported again, against ONNX Runtime."""

import pytest

from harness import assert_close, build, rewrite, run_onnxruntime
from op_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_op(name, tmp_path):
    case, path = CASES[name], tmp_path / "model.onnx"
    feed = case.write(path)
    expected = run_onnxruntime(path, feed)
    for got in (build(path)(**feed), run_onnxruntime(rewrite(path, "exported.onnx"), feed)):
        assert got.keys() == expected.keys()
        for output in expected:
            assert_close(got[output], expected[output], tolerance=case.tolerance)
