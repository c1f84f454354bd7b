"""Random transformers and routings, on the CPU, on the emulator and exported. MOD_SEEDS says how many."""

import os
import random

import pytest
from emulated import Library

from harness import assert_close, build, rewrite, run_in_steps, run_onnxruntime
from transformer import Config, make_inputs, write


def draw_passes(draw, config):
    def spell(**choices):
        return " ".join(f"{name.replace('_', '-')}={draw.choice(values)}" for name, values in choices.items())

    blocks, shares, passes = ["all", *map(str, range(config.layers))], ["0.1", "1/3", "0.5", "0.9", "1"], []
    rules = [draw.choice(["topk", "threshold", "predictor"])]
    if draw.random() < 0.4:
        passes.append(
            "--mod-add-experts=" + spell(blocks=blocks, experts=[2, 3], capacity=shares, no_op=[0, 1], select=rules)
        )
    options = spell(blocks=blocks, capacity=shares, select=rules, keep_first=[0, 1, 3], gate=["raw", "sigmoid", "one"])
    options += " " + spell(unit=["block", "attention", "mlp", "both"], router=["linear", "normed"])
    if draw.random() < 0.5:
        options += " " + spell(
            keys=["router"], key_capacity=shares, window=[1, 5, 70] if config.window else [0, 1, 5, 70]
        )
    else:
        options += " " + spell(keys=["routed", "all"])
    return [*passes, f"--mod-convert={options}"]


@pytest.mark.parametrize("seed", range(int(os.getenv("MOD_SEEDS", "3"))))
def test_all_agree(seed, tmp_path):
    draw = random.Random(seed)
    heads, groups = draw.choice([(1, 1), (3, 1), (4, 2)])
    sizes = {"head_size": draw.choice([6, 16, 22]), "hidden": draw.randrange(5, 70), "window": draw.choice([0, 0, 11])}
    config = Config(
        draw.choice(["gpt2", "llama", "bert"]), draw.choice([1, 2]), heads, groups=groups, seed=seed, **sizes
    )
    passes = draw_passes(draw, config)
    print(config, passes)
    path = rewrite(write(config, tmp_path / "dense.onnx"), "routed.onnx", *passes)
    feed = make_inputs([draw.randrange(1, 90) for _ in range(draw.randrange(1, 4))], draw.random() < 0.5, seed)
    expected, real = run_onnxruntime(path, feed), feed["attention_mask"] == 1

    decodes = config.style != "bert" and "select=topk" not in passes[-1]
    model = build(path, *["--decode"] * decodes)
    assert_close(model(**feed)["output"], expected["output"], real)
    Library(path).check(feed, expected, where=real)
    if decodes:
        assert_close(run_in_steps(model, feed, draw.choice([1, 4])), expected["output"], real)
