"""Decoding in steps against ONNX Runtime on the whole sequence, past several tiles and growths of the cache."""

import numpy as np
import pytest

from harness import assert_close, rewrite, run_onnxruntime, save_inputs
from mod_mlir._tools import run_tool
from transformer import Config, make_inputs, write

GPT2 = Config(layers=2)
LLAMA = Config("llama", layers=2, heads=6, groups=2, head_size=10, hidden=1000, window=70)
CASES = {
    "dense": (LLAMA, None, "native"),
    "routed-keys": (LLAMA, "blocks=all select=threshold keys=routed gate=sigmoid keep-first=3", "avx2"),
    "all-keys": (GPT2, "blocks=all select=predictor keys=all unit=both", "native"),
}


@pytest.mark.parametrize("name", CASES)
def test_steps_give_the_whole_run(name, tmp_path):
    config, routing, cpu = CASES[name]
    path = write(config, tmp_path / "dense.onnx")
    path = rewrite(path, "routed.onnx", f"--mod-convert={routing}") if routing else path
    library = tmp_path / "model.so"
    run_tool("mod-compile", path, "--decode", f"--cpu={cpu}", "-o", library)
    for lengths, left in [([150], False), ([137, 1, 90, 64, 65, 3, 20, 41, 100], True)]:
        feed = make_inputs(lengths, left)
        expected = run_onnxruntime(path, feed)["output"]
        save_inputs(tmp_path, feed)
        for step in (1, 7, 130):
            run_tool("mod-run", library, f"--inputs={tmp_path}", f"--outputs={tmp_path}", f"--step={step}")
            got = np.load(tmp_path / "output.npy")
            assert np.isfinite(got).all()
            assert_close(got, expected, feed["attention_mask"] == 1)
