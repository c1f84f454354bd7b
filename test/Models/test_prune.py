"""Removing heads and columns, against the dense model with their outputs at zero."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import mod_mlir
from decoders import write_decoder
from harness import assert_close, assert_refused, build, read_weights, rewrite, run_onnxruntime
from transformer import Config, Transformer, make_inputs, write


class Biased(Transformer):
    """Each head has a bias of its own, and a slope."""

    def weigh(self, scores):
        g = self.g
        keys = g.Cast(self.positions, to=onnx.TensorProto.FLOAT)
        return super().weigh(g.Add(scores, g.Mul(g.weight(self.config.heads, 1, 1, scale=0.3), keys)))


@pytest.mark.parametrize(
    ("style", "groups", "kind"), [("gpt2", 6, Biased), ("bert", 6, Transformer), ("llama", 3, Transformer)]
)
def test_the_rest_computes_what_it_did(style, groups, kind, tmp_path):
    config = Config(style, layers=2, heads=6, head_size=4, groups=groups, hidden=37, positions=32)
    dense, feed = write(config, tmp_path / "dense.onnx", kind), make_inputs([13, 13])
    random = np.random.default_rng(0)
    orders = {"0.attention": random.permutation(groups), "1.mlp": random.permutation(config.hidden)}
    save_file(orders, tmp_path / "order")
    pruned = rewrite(dense, "pruned.onnx", f"--mod-prune=heads=2,1 columns=0,11 order={tmp_path}/order")

    model = onnx.load(dense)
    square, deep = (
        [each for each in model.graph.initializer if each.dims == [rows, config.width]]
        for rows in (config.width, config.hidden)
    )
    dropped = [(square[0], groups, orders["0.attention"][2:]), (square[1], groups, slice(1, None))]
    for weight, count, channels in [*dropped, (deep[1], config.hidden, orders["1.mlp"][11:])]:
        matrix = onnx.numpy_helper.to_array(weight).copy()
        matrix.reshape(count, -1)[channels] = 0
        weight.CopyFrom(onnx.numpy_helper.from_array(matrix, weight.name))
    onnx.save(model, tmp_path / "zeroed.onnx")

    expected = run_onnxruntime(tmp_path / "zeroed.onnx", feed)["output"]
    assert_close(run_onnxruntime(pruned, feed)["output"], expected)
    assert_close(build(pruned)(**feed)["output"], expected)
    assert not {square[0].name, deep[1].name} & set(read_weights(pruned))
    left = [block["prunable"] for block in mod_mlir.describe(pruned)["blocks"]]
    assert left == [{"attention": 2, "mlp": 37}, {"attention": 1, "mlp": 11}]


@pytest.mark.parametrize("form", ["step", "merged"])
def test_a_cache_keeps_its_heads(form, tmp_path):
    dense = write_decoder(tmp_path / "dense.onnx", form)
    assert_refused(f"mod-opt {dense} --mod-prune=heads=1", "block 0 has no heads to remove", "no cache")
    pruned = rewrite(dense, "pruned.onnx", "--mod-prune=columns=3")
    assert mod_mlir.describe(pruned)["blocks"][0]["prunable"] == {"mlp": 3}
