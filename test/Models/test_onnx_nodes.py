"""ONNX's own node tests: each passes, or is refused by name. MOD_ALL_NODES=1 runs them all, and not one for each op."""

import os
import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import mod_mlir
from harness import build
from mod_mlir._tools import run_tool


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def prepare(case):
    """The model and its inputs. Sizes and axes become initializers, as they are in a real model."""
    model, feed = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    op = model.graph.node[0].op_type
    for number, (port, value) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=True)):
        if not port.type.HasField("tensor_type"):
            continue
        array = as_array(value)
        is_size = array.ndim <= 1 and array.size <= 8 and number > 0 and op not in ("Add", "Sub", "Mul", "Div", "Mod")
        if is_size or op in ("ConstantOfShape", "Range"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        else:
            feed[port.name] = array
    del model.graph.input[:]
    fixed = {tensor.name for tensor in model.graph.initializer}
    model.graph.input.extend(port for port in case.model.graph.input if port.name not in fixed)
    return model, feed


def judge(case, path):
    """None if it passes, "refused", or else what is wrong."""
    model, feed = prepare(case)
    onnx.save(model, path)
    try:
        outputs = build(path, threads=1)(**feed)
    except mod_mlir.Error as error:
        names = any(
            word in str(error) for word in ("node '", "input '", "tensor '", "output '", "an opset", "unsupported ops")
        )
        return "refused" if names and "error:" in str(error) and "Stack dump" not in str(error) else str(error)[:300]
    for got, expected in zip(outputs.values(), map(as_array, case.data_sets[0][1]), strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return f"gives {got.dtype}{got.shape} for {expected.dtype}{expected.shape}"
        # Half floats are computed in f32, and rounded once.
        is_half = expected.dtype in (np.float16, ml_dtypes.bfloat16)
        rtol = max(case.rtol, 2 * float(ml_dtypes.finfo(expected.dtype).eps)) if is_half else case.rtol
        if expected.dtype.kind in "biu":
            if not np.array_equal(got, expected):
                return f"gives {got.ravel()[:8]} for {expected.ravel()[:8]}"
        elif not np.allclose(got.astype("f8"), expected.astype("f8"), rtol, max(case.atol, 1e-6), equal_nan=True):
            return f"is off by {np.abs(got.astype('f8') - expected.astype('f8')).max()}"
    return None


def test_node_tests(tmp_path):
    claimed = set(run_tool("mod-opt", "--list-onnx-ops").split())
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passed, wrong, counts = set(), {}, {None: 0, "refused": 0}
    for number, case in enumerate(cases):
        (op, *others) = (node.op_type for node in case.model.graph.node)
        if others or op not in claimed or (op in passed and "MOD_ALL_NODES" not in os.environ):
            continue
        if (verdict := judge(case, tmp_path / f"{number}.onnx")) in counts:
            counts[verdict] += 1
            passed |= {op} if verdict is None else set()
        else:
            wrong[case.name] = verdict
    print(f"{counts[None]} pass, of {len(passed)} ops; {counts['refused']} are refused")
    assert not wrong, "\n".join(f"{name}: {verdict}" for name, verdict in wrong.items())
    assert len(passed) > 100
