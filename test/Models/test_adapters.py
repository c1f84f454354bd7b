"""Low-rank adapters, and the gradients of inputs."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from harness import assert_close, build, rewrite, run_onnxruntime
from transformer import Config, make_inputs, write

CONFIG = Config(layers=2, hidden=37, positions=32)


def store_transposed(path, dtype):
    """As PyTorch keeps its matrices, and in `dtype`."""
    model = onnx.load(path)
    used = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for weight in (each for each in model.graph.initializer if each.name in used):
        name, stored = weight.name, onnx.numpy_helper.to_array(weight).T.astype(dtype, order="C")
        weight.CopyFrom(onnx.numpy_helper.from_array(stored, f"{name}.stored"))
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [f"{name}.T"], [name], to=onnx.TensorProto.FLOAT))
        model.graph.node.insert(0, onnx.helper.make_node("Transpose", [weight.name], [f"{name}.T"]))
    onnx.save(model, path)


@pytest.mark.parametrize(("stored", "tolerance"), [(None, 2e-5), ("f4", 2e-5), ("f2", 5e-3)])
def test_merging_keeps_the_result(stored, tolerance, tmp_path):
    dense, file, feed = write(CONFIG, tmp_path / "dense.onnx"), tmp_path / "new.safetensors", make_inputs([13, 13])
    if stored:
        store_transposed(dense, stored)
    save = f"--mod-save-weights=file={file} names=*.up"
    fresh = rewrite(dense, "fresh.onnx", "--mod-add-adapters=rank=3", save)
    original = run_onnxruntime(dense, feed)["output"]
    assert_close(run_onnxruntime(fresh, feed)["output"], original)

    random = np.random.default_rng(0)
    ups = {name: random.normal(0, 0.2, each.shape).astype("f4") for name, each in load_file(file).items()}
    assert len(ups) == 8
    save_file(ups, file)
    trained = rewrite(fresh, "trained.onnx", f"--mod-load-weights=file={file}")
    expected = run_onnxruntime(trained, feed)["output"]
    assert np.abs(expected - original).max() > 0.1
    merged = rewrite(trained, "merged.onnx", "--mod-merge-adapters")
    assert_close(run_onnxruntime(merged, feed)["output"], expected, tolerance=tolerance)


def test_a_nudge_has_the_streams_gradient_and_can_undo_a_unit(tmp_path):
    dense, feed = write(CONFIG, tmp_path / "dense.onnx"), make_inputs([11, 6])
    zeros = {f"mod.router.{block}.weight": np.zeros(CONFIG.width, "f4") for block in (0, 1)}
    save_file(zeros, tmp_path / "zeros")
    passes = "--mod-convert=blocks=all capacity=1", f"--mod-load-weights=file={tmp_path}/zeros", "--mod-probe"
    model = build(rewrite(dense, "probed.mlir", *passes, "--mod-grad=wrt=mod.nudge.*"))
    real = feed["attention_mask"][..., None].astype("f4")
    seed, direction = np.random.default_rng(0).standard_normal((2, 2, 11, CONFIG.width), "f4") * real

    def run(nudge):
        given = {port.name: np.zeros_like(seed) for port in model._inputs}
        return model(**given | feed | {"output.grad": seed, "mod.nudge.0": nudge})

    found, step = run(0 * seed), 1e-2
    slope = ((run(step * direction)["output"] - run(-step * direction)["output"]) * seed).sum() / (2 * step)
    assert (found["mod.nudge.0.grad"] * direction).sum() == pytest.approx(slope, rel=2e-3)
    assert_close(run(-found["mod.update.0"])["mod.input.1"], found["mod.input.0"])
