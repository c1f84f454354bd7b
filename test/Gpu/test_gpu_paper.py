"""Experts, key routers and controls, against the CPU, which test_paper.py checks against PyTorch."""

import numpy as np
import pytest
from emulated import TILINGS, Library
from test_gpu_decode import decode

from harness import assert_close, build, rewrite
from transformer import Config, make_inputs, write

CONFIG = Config("llama", layers=1, heads=2, groups=1, head_size=12, hidden=37)
CASES = {
    "staged": ("--mod-add-experts=experts=2 no-op=1", "--mod-convert=blocks=0 keys=router gate=sigmoid"),
    "window": ("--mod-convert=blocks=0 keys=router window=3 gate=sigmoid",),
}


@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_steps(name, tmp_path):
    path = rewrite(write(CONFIG, tmp_path / "dense.onnx"), "routed.onnx", *CASES[name], "--mod-add-controls")
    controls = {"mod.controls": np.array([[0.4, -0.3]], "f4")}
    feed = make_inputs([70, 5]) | controls
    real = feed["attention_mask"] == 1
    feed["output.grad"] = np.random.default_rng(0).standard_normal((2, 70, CONFIG.width), "f4") * real[..., None]
    gradient = rewrite(path, "gradient.mlir", "--mod-grad=wrt=*")
    expected = build(gradient)(**feed)
    output = expected.pop("output")
    library = Library(gradient)
    library.check(feed, expected, 1e-4)
    assert_close(library.load()(**feed)["output"], output, real)

    causal, feed = rewrite(path, "causal.onnx", "--mod-set=select=threshold"), make_inputs([30]) | controls
    library, expected = Library(causal, "f32", "--decode"), build(causal)(**feed)
    assert_close(decode(library, feed, TILINGS[0]), expected["output"])
    library.record("decode", feed, expected)
