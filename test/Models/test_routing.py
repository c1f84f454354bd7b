"""Whole transformers, dense and routed."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import CPUS, assert_close, build, read_weights, rewrite, run_onnxruntime
from reference import run_masked, run_router, select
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
    ("block", "unit", "mode", "gate", "keys", "router"),
    [
        (1, "block", "topk", "raw", "routed", "linear"),
        (2, "block", "topk", "one", "all", "normed"),
        (0, "block", "threshold", "sigmoid", "routed", "random"),
        (2, "attention", "threshold", "raw", "all", "linear"),
        (0, "mlp", "predictor", "raw", "all", "linear"),
        (2, "both", "predictor", "sigmoid", "routed", "normed"),
    ],
)
def test_routing_matches_a_masked_dense_model(path, block, unit, mode, gate, keys, router):
    last = 2 if keys == "all" else 0
    options = f"blocks={block} unit={unit} select={mode} gate={gate} keys={keys} router={router} keep-last={last}"
    routed = rewrite(rewrite(path, "first.onnx", f"--mod-convert={options} capacity=0.4"), "r.onnx", "--mod-expose")
    labels = {u: f"{block}.{u}" for u in ("attention", "mlp")} if unit == "both" else {unit: block}
    weights, model = read_weights(routed), build(routed)
    for feed in FEEDS:
        real = feed["attention_mask"] == 1
        for got in (model(**feed), run_onnxruntime(routed, feed)):
            units = {}
            for name, label in labels.items():
                scores, chosen = got[f"mod.scores.{label}"], np.zeros_like(real)
                logits = got[f"mod.logits.{label}"] if mode == "predictor" else scores
                for b, rows in enumerate(got[f"mod.rows.{label}"]):
                    assert rows[rows >= 0].tolist() == select(logits[b], real[b], mode, "0.4", 1, last)
                    chosen[b, rows[rows >= 0]] = True
                units[name] = chosen, {"raw": scores, "sigmoid": 1 / (1 + np.exp(-scores)), "one": 1}[gate]
            expected, inputs = run_masked(path, block, feed, units, keys == "routed")
            assert_close(got["output"], expected, real)
            for name, label in labels.items() if router != "random" else ():
                scores, logits = run_router(weights, label, inputs[name], router == "normed")
                assert_close(got[f"mod.scores.{label}"], scores, real)
                if mode == "predictor":
                    assert_close(got[f"mod.logits.{label}"], logits, real)


@pytest.mark.parametrize(
    ("converted", "meanwhile"), [("threshold", "select=topk"), ("predictor", "select=topk"), ("predictor", "")]
)
def test_router_loss(tmp_path, converted, meanwhile):
    path = write(CONFIGS["gpt2"], tmp_path / "dense.onnx")
    options = f"--mod-convert=blocks=0,2 unit=block,both capacity=0.3 keep-last=1 select={converted}"
    routed = rewrite(
        rewrite(path, "routed.onnx", options), "loss.onnx", f"--mod-router-loss={meanwhile}", "--mod-expose"
    )
    model = build(routed)
    for feed in FEEDS:
        real = feed["attention_mask"] == 1
        for got in (model(**feed), run_onnxruntime(routed, feed)):
            losses = []
            for label in ("0", "2.attention", "2.mlp"):
                scores, target = got[f"mod.scores.{label}"], np.zeros_like(real)
                logits = got[f"mod.logits.{label}"] if converted == "predictor" else scores
                for b, rows in enumerate(got[f"mod.rows.{label}"]):
                    top = select(scores[b], real[b], "topk", "0.3", 1, 1)
                    wanted = top if meanwhile else select(logits[b], real[b], converted, "0.3", 1, 1)
                    assert rows[rows >= 0].tolist() == wanted
                    target[b, top] = True
                z, t = logits[real], target[real]
                cells = [(z > 0) & t, (z > 0) & ~t, (z <= 0) & t, (z <= 0) & ~t]
                assert_close(got[f"mod.confusion.{label}"], np.sum(cells, 1))
                losses.append(np.logaddexp(0, np.where(t, -z, z)).mean())
            assert_close(got["mod.router_loss"], np.array(np.mean(losses)))


def test_a_router_of_zeros_gets_a_gradient_of_a_half_less_the_target(tmp_path):
    path, file = write(Config(layers=1), tmp_path / "dense.onnx"), tmp_path / "zeros.safetensors"
    routed = rewrite(path, "routed.onnx", "--mod-convert=blocks=0 unit=mlp capacity=0.25")
    save_file({"mod.router.0.weight": np.zeros(64, "f4")}, file)
    passes = f"--mod-load-weights=file={file}", "--mod-router-loss", "--mod-grad=wrt=mod.router.*"
    seeds = {"output.grad": np.zeros((2, 12, 64), "f4"), "mod.router_loss.grad": np.array(1, "f4")}
    got = build(rewrite(routed, "gradient.mlir", *passes))(**make_inputs([12, 8]), **seeds)
    assert_close(got["mod.router.0.bias.grad"], np.array([0.5 - 0.25], "f4"))


def test_a_predictors_loss_leaves_the_model_alone(tmp_path):
    path = write(Config(layers=1), tmp_path / "dense.onnx")
    passes = "--mod-convert=blocks=0 select=predictor", "--mod-router-loss=select=topk", "--mod-grad=wrt=*"
    seeds = {"output.grad": np.zeros((2, 12, 64), "f4"), "mod.router_loss.grad": np.array(1, "f4")}
    got = build(rewrite(path, "gradient.mlir", *passes))(**make_inputs([12, 8]), **seeds)
    for name, gradient in got.items():
        assert not name.endswith(".grad") or gradient.any() == (".predictor." in name)


def test_saved_weights_are_the_parameters_and_load_back(tmp_path):
    path = write(CONFIGS["llama"], tmp_path / "dense.onnx")
    file = tmp_path / "weights.safetensors"
    routed = rewrite(path, "routed.onnx", "--mod-convert=select=predictor", f"--mod-save-weights=file={file}")
    saved, stored = load_file(file), read_weights(routed)
    # What is left out is RoPE's frequencies.
    assert {stored[name].shape for name in stored.keys() - saved.keys()} == {(10,)}
    assert all(np.array_equal(w, stored[name]) for name, w in saved.items())
    save_file({name: 2 * w + 1 for name, w in saved.items()}, file)
    loaded = read_weights(rewrite(routed, "loaded.onnx", f"--mod-load-weights=file={file}"))
    assert all(np.array_equal(2 * w + 1, loaded[name]) for name, w in saved.items())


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


@pytest.mark.parametrize("mode", ["threshold", "predictor"])
def test_causal_selection_ignores_later_tokens(tmp_path, mode):
    path = write(CONFIGS["llama"], tmp_path / "dense.onnx")
    model = build(rewrite(path, "routed.onnx", f"--mod-convert=preset=paper blocks=all select={mode}"))
    feed = make_inputs([150])
    prefix = {name: array[:, :80] for name, array in feed.items()}
    assert_close(model(**feed)["output"][:, :80], model(**prefix)["output"])


def test_set_gives_what_convert_gives(path):
    wanted = "capacity=0.75 select=predictor keep-first=3 keep-last=2 gate=sigmoid"
    direct = rewrite(path, "direct.onnx", f"--mod-convert={wanted}")
    changed = rewrite(rewrite(path, "first.onnx", "--mod-convert"), "changed.onnx", f"--mod-set={wanted}")
    assert_close(run_onnxruntime(changed, FEEDS[2])["output"], run_onnxruntime(direct, FEEDS[2])["output"])


def test_results_do_not_depend_on_the_threads(path):
    routed = rewrite(path, "routed.onnx", "--mod-convert")
    results = [build(routed, threads=threads)(**FEEDS[2])["output"] for threads in (1, 3)]
    np.testing.assert_array_equal(*results)
