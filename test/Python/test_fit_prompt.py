"""mod-fit --route=prompt, on a small random model."""

import numpy as np
import pytest
import torch

import mod_mlir
from harness import assert_close, assert_refused, read_weights, rewrite, run_onnxruntime
from mod_mlir._fit.prompt import run
from mod_mlir._fit.prompt.judge import Judge
from mod_mlir._fit.prompt.search import Search
from test_fit import Page
from transformer import Config, make_inputs, write

CONFIG = Config("gpt2", layers=3, heads=2, head_size=8, hidden=32, positions=64)


@pytest.fixture
def folder(tmp_path):
    write(CONFIG, tmp_path / "dense.onnx")
    feed = make_inputs([64] * 200)
    np.savez(tmp_path / "data.npz", **feed | {"input_ids": feed["input_ids"] % CONFIG.width})
    return tmp_path


def fit(folder, **options):
    given = {"data": folder / "data.npz", "route": "prompt", "threads": 1, "quiet": True}
    return mod_mlir.fit(folder / "dense.onnx", folder / "fitted.onnx", **given | options)


def measure_kl(dense, routed, feed):
    expected, got = (torch.from_numpy(run_onnxruntime(path, feed)["output"][:, -1]) for path in (dense, routed))
    return float((expected.softmax(1) * (expected.log_softmax(1) - got.log_softmax(1))).sum(1).mean())


def test_a_fit(folder, monkeypatch):
    """It is interrupted once, and is said not to copy until its router is widened twice."""
    losses, judge, train = iter([0.5, 0.5, 0.5]), Judge.__call__, run.PromptRun._train

    def interrupt(*_):
        monkeypatch.setattr(run.PromptRun, "_train", train)
        monkeypatch.setattr(Search, "survey", None)
        raise KeyboardInterrupt

    def fail_at_first(self, model):
        return judge(self, model)._replace(lost_copies=next(losses, 0) if hasattr(model, "__self__") else 0)

    monkeypatch.setattr(Judge, "__call__", fail_at_first)
    monkeypatch.setattr(run.PromptRun, "_train", interrupt)
    options = {"flops": 0.62, "steps": 4, "report": folder / "report.html"}
    with pytest.raises(KeyboardInterrupt):
        fit(folder, **options)
    result = fit(folder, **options)
    assert result.flops > 0.62
    assert result.steps == 4
    assert min(result.capacities.values()) in run._WIDER_SHARES
    assert any("over the budget, so as to copy" in warning for warning in result.warnings)
    assert [figures.tokens for figures in result.prompts] == [48]
    assert {"First token", "Perplexity", "Copying"} <= set(Page((folder / "report.html").read_text()).texts)

    # The model's own weights stay, and a short prompt is as it was.
    dense, fitted, short = folder / "dense.onnx", folder / "fitted.onnx", make_inputs([9, 9])
    assert_close(run_onnxruntime(fitted, short)["output"], run_onnxruntime(dense, short)["output"])


def test_the_fit_beats_copied_projections(folder):
    result, feed = fit(folder, flops=0.56, steps=4), make_inputs([48] * 32, seed=1)
    feed["input_ids"] %= CONFIG.width
    dense, fitted = folder / "dense.onnx", folder / "fitted.onnx"
    assert result.flops == pytest.approx(0.56) and 0 < min(result.capacities.values()) < 0.5
    routers = mod_mlir.describe(fitted)["routers"]
    units = f"blocks={','.join(str(r['block']) for r in routers)} unit={','.join(r['unit'] for r in routers)}"
    plain = rewrite(dense, "plain.onnx", f"--mod-convert={units} keys=separate select=none keep-last=8")
    assert read_weights(plain).keys() == read_weights(fitted).keys()
    assert measure_kl(dense, fitted, feed) < 0.8 * measure_kl(dense, plain, feed)


@pytest.mark.parametrize(
    ("style", "length", "flags", "message"),
    [
        ("bert", 64, "--flops=0.5", "prompt needs a causal language model"),
        ("gpt2", 20, "--flops=0.5", "prompt needs samples of at least 48 tokens, got 20"),
        ("gpt2", 64, "--flops=0.1", "a prompt's keys and values, and its end, take"),
        ("gpt2", 64, "--flops=0.9", "but the model predicts 8"),
        ("gpt2", 64, "--flops=0.5 --rank=4", "option '--rank' does not apply to --route=prompt"),
    ],
)
def test_refusals(tmp_path, style, length, flags, message):
    write(Config(style, layers=1, heads=1, head_size=8, hidden=8, positions=64), tmp_path / "dense.onnx")
    np.savez(tmp_path / "data.npz", **make_inputs([length] * 20))
    assert_refused(f"mod-fit dense.onnx --data=data.npz --route=prompt {flags} -o f.onnx", message, cwd=tmp_path)
