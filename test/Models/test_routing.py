"""Whole transformers, dense and routed."""

import numpy as np
import onnx
import pytest

from harness import CPUS, assert_close, build, rewrite, run_onnxruntime
from reference import run_masked, select
from transformer import Config, make_inputs, write

CONFIGS = {
    "gpt2": Config("gpt2", layers=3, heads=3, head_size=20, hidden=77),
    "llama": Config("llama", layers=3, heads=6, groups=2, head_size=10, window=70),
    "bert": Config("bert", layers=3),
}
FEEDS = [make_inputs([1]), make_inputs([7, 1, 4]), make_inputs([131, 200, 66], left=True)]


@pytest.fixture(params=CONFIGS)
def path(request, tmp_path):
    return write(CONFIGS[request.param], tmp_path / "dense.onnx")


@pytest.mark.parametrize("cpu", CPUS)
def test_dense_and_full_capacity_match_onnxruntime(path, cpu):
    full = rewrite(path, "full.onnx", "--mod-convert=blocks=all capacity=1 gate=one keys=routed")
    for model in (build(path, f"--cpu={cpu}"), build(full, f"--cpu={cpu}")):
        for feed in FEEDS:
            got = model(**feed)["output"]
            assert np.isfinite(got).all()
            assert_close(got, run_onnxruntime(path, feed)["output"], feed["attention_mask"] == 1)


@pytest.mark.parametrize(
    ("block", "mode", "gate", "keys", "router"),
    [
        (1, "topk", "raw", "routed", "linear"),
        (2, "topk", "one", "all", "normed"),
        (0, "threshold", "sigmoid", "routed", "random"),
        (2, "threshold", "raw", "all", "linear"),
    ],
)
def test_routing_matches_a_masked_dense_model(path, block, mode, gate, keys, router):
    options = f"blocks={block} capacity=0.4 keep-first=1 select={mode} gate={gate} keys={keys} router={router}"
    routed = rewrite(path, "routed.onnx", f"--mod-convert={options}", "--mod-expose")
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(routed).graph.initializer}
    model = build(routed)
    for feed in FEEDS:
        real = feed["attention_mask"] == 1
        for got in (model(**feed), run_onnxruntime(routed, feed)):
            scores, chosen = got[f"mod.scores.{block}"], np.zeros_like(real)
            for b, rows in enumerate(got[f"mod.rows.{block}"]):
                assert rows[rows >= 0].tolist() == select(scores[b], real[b], mode, "0.4", 1)
                chosen[b, rows[rows >= 0]] = True
            gates = {"raw": scores, "sigmoid": 1 / (1 + np.exp(-scores)), "one": 1}[gate]
            expected, x = run_masked(path, block, feed, chosen, gates, keys == "routed")
            assert_close(got["output"], expected, real)
            if router != "random":
                x = x / np.sqrt((x * x).mean(-1, keepdims=True)) if router == "normed" else x
                assert_close(scores, x @ weights[f"mod.router.{block}.weight"], real)


def test_random_scores_are_gaussian_and_portable(tmp_path):
    path = write(Config(layers=1), tmp_path / "dense.onnx")
    routed = rewrite(path, "routed.onnx", "--mod-convert=blocks=0 router=random", "--mod-expose")
    feed = make_inputs([1000] * 4)
    scores = build(routed)(**feed)["mod.scores.0"]
    assert_close(scores, run_onnxruntime(routed, feed)["mod.scores.0"])
    assert abs(scores.mean()) < 0.06 and abs(scores.std() - 1) < 0.05
    assert abs(np.corrcoef(scores)[0, 1]) < 0.1 and abs(np.corrcoef(scores[0, 1:], scores[0, :-1])[0, 1]) < 0.1


def test_a_sequence_ignores_padding_and_its_batch(path):
    model = build(rewrite(path, "routed.onnx", "--mod-convert=preset=paper blocks=all capacity=0.5"))
    batch = make_inputs([90, 37, 0])
    alone = {name: array[1:2, :37] for name, array in batch.items()}
    together = model(**batch)["output"]
    assert np.isfinite(together).all()
    assert_close(together[1:2, :37], model(**alone)["output"])


def test_a_threshold_is_causal(tmp_path):
    path = write(CONFIGS["llama"], tmp_path / "dense.onnx")
    model = build(rewrite(path, "routed.onnx", "--mod-convert=preset=paper blocks=all select=threshold"))
    feed = make_inputs([150])
    prefix = {name: array[:, :80] for name, array in feed.items()}
    assert_close(model(**feed)["output"][:, :80], model(**prefix)["output"])


def test_set_gives_what_convert_gives(path):
    wanted = "capacity=0.75 select=threshold keep-first=3 gate=sigmoid"
    direct = rewrite(path, "direct.onnx", f"--mod-convert={wanted}")
    changed = rewrite(rewrite(path, "first.onnx", "--mod-convert"), "changed.onnx", f"--mod-set={wanted}")
    assert_close(run_onnxruntime(changed, FEEDS[2])["output"], run_onnxruntime(direct, FEEDS[2])["output"])


def test_results_do_not_depend_on_the_threads(path):
    routed = rewrite(path, "routed.onnx", "--mod-convert")
    results = [build(routed, threads=threads)(**FEEDS[2])["output"] for threads in (1, 3)]
    np.testing.assert_array_equal(*results)
