"""Generating, and a model's sequences, against whole runs in ONNX Runtime."""

import os
import signal

import numpy as np
import onnx
import pytest
import torch

import mod_mlir
from harness import assert_close, count_work, rewrite, run_onnxruntime
from transformer import Config, write

# The output is as wide as the vocabulary, so it serves as logits.
CONFIG = Config(layers=2, vocabulary=64, positions=80)
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [27], [18, 28, 18]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = write(CONFIG, tmp_path_factory.mktemp("generate") / "dense.onnx")
    return rewrite(path, "routed.onnx", "--mod-convert=blocks=all select=threshold keys=routed gate=sigmoid")


@pytest.fixture(scope="module")
def compiled(path):
    return mod_mlir.compile(path, decode=True, threads=1)


@pytest.fixture
def model(compiled):
    compiled.reset()
    return compiled


def make_feed(*rows):
    return {"input_ids": np.array(rows), "attention_mask": np.ones_like(rows)}


def as_lists(rows):
    return [row.tolist() for row in rows]


def test_a_ragged_batch_is_greedy_and_as_if_alone(path, model):
    exposed = rewrite(path, "exposed.onnx", "--mod-expose")
    batch = as_lists(model.generate(PROMPTS, 70))
    for number, (prompt, tokens) in enumerate(zip(PROMPTS, batch, strict=True)):
        whole = run_onnxruntime(exposed, make_feed(tokens[:-1]))
        assert tokens == prompt + whole["output"][0, len(prompt) - 1 :].argmax(1).tolist()
        assert model.get_length(number) == len(prompt) + 69
        assert model.get_taken(number) == {block: whole[f"mod.rows.{block}"][0].tolist() for block in "01"}
    assert [model.generate([prompt], 70)[0].tolist() for prompt in PROMPTS] == batch


def test_sequences_end_at_different_times(model):
    prompts, options = torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=torch.int32), {"temperature": 2, "seed": 0}
    whole, seen = model.generate(prompts, 12, **options), [[], [], []]
    assert whole.shape == (3, 14) and whole.dtype == np.int64

    def take(sequence, token):
        seen[sequence].append(token)
        assert model.get_length(sequence) == 1 + len(seen[sequence])
        return sequence == 1 and len(seen[1]) == 2

    stop = whole[0, 5]
    got = model.generate(prompts, 12, stop_tokens=[stop], on_token=take, **options)
    for row, full, tokens, most in zip(as_lists(got), as_lists(whole), seen, (12, 2, 12), strict=True):
        assert tokens == full[2:][: min(most, [*full[2:], stop].index(stop) + 1)]
        assert row == full[:2] + tokens + tokens[-1:] * (got.shape[1] - 2 - len(tokens))
    assert len({len(tokens) for tokens in seen}) > 1
    assert as_lists(model.generate(PROMPTS, 0)) == PROMPTS


def test_seeds(model):
    def sample(prompts, seed):
        return as_lists(model.generate(prompts, 30, temperature=2, seed=seed))

    assert sample(PROMPTS, 5) == [sample([prompt], 5 + i)[0] for i, prompt in enumerate(PROMPTS)] != sample(PROMPTS, 6)
    assert sample(PROMPTS, None) != sample(PROMPTS, None)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 0, 0), (5, 0, 0), (0, 0.5, 0), (12, 0.7, 0), (0, 0, 0.2), (0, 0.9, 0.1)]
)
def test_draws_follow_the_logits(model, top_k, top_p, min_p):
    count, temperature = 2000, 0.8
    weights = np.exp(model(**make_feed([7]))["output"][0, 0].astype("f8") / temperature)
    order = np.argsort(-weights)[: top_k or None]
    if top_p:
        order = order[: np.searchsorted(weights[order].cumsum() / weights[order].sum(), top_p) + 1]
    order = order[weights[order] >= min_p * weights.max()]
    expected = np.zeros(CONFIG.vocabulary)
    expected[order] = count * weights[order] / weights[order].sum()
    options = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    drawn = model.generate(np.full((count, 1), 7), 1, temperature=temperature, seed=0, **options)
    counts = np.bincount(drawn[:, 1], minlength=CONFIG.vocabulary)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("penalty", [1, 1.7, 0.6])
def test_penalties_and_suppressed_tokens(model, penalty):
    plain = as_lists(model.generate(PROMPTS, 2))
    never, not_first = [plain[0][-1], 1000], [row[-2] for row in plain]
    options = {"repetition_penalty": penalty, "suppress_tokens": never, "begin_suppress_tokens": not_first}
    for prompt, tokens in zip(PROMPTS, as_lists(model.generate(PROMPTS, 70, **options)), strict=True):
        for t, logits in enumerate(model(input_ids=[tokens[:-1]])["output"][0, len(prompt) - 1 :], len(prompt)):
            seen = logits[tokens[:t]]
            logits[tokens[:t]] = np.where(seen < 0, seen * penalty, seen / penalty)
            logits[never[:1] + (not_first if t == len(prompt) else [])] = -np.inf
            assert tokens[t] == logits.argmax()


def test_reuse_feeds_only_what_is_new(model):
    def run(prompts, reuse):
        model._api.mod_session_set_profiling(model._session, 1)
        tokens = as_lists(model.generate(prompts, 1, reuse=reuse, repetition_penalty=1.5))
        work = count_work(model._read_profile(), "matmul")
        model._api.mod_session_set_profiling(model._session, 0)
        return tokens, work

    first = model.generate([list(range(40))], 9)[0].tolist()
    for prompt in ([*first, 5, 6], [*first[:37], 9, 9, 9]):
        (reused, little), (fresh, much) = run([prompt], True), run([prompt], False)
        assert reused == fresh and 0 < little < much / 4
    # Nothing shared, all of it shared, and a sequence that is new.
    model.generate(PROMPTS[:2], 5)
    prompts = [[8, 8], PROMPTS[1], PROMPTS[2]]
    assert as_lists(model.generate(prompts, 9, reuse=True)) == as_lists(model.generate(prompts, 9))
    # What was fed as padding is not what a prompt would feed.
    model.reset()
    model.append(input_ids=[[1, 2, 3, 4]], attention_mask=[[1, 0, 1, 1]])
    model.generate([[1, 2, 3, 4]], 1, reuse=True)
    assert_close(model.append(input_ids=[[5]])["output"], model(input_ids=[[1, 2, 3, 4, 5]])["output"][:, -1:])


def test_append_rewind_and_reset(path, model):
    first, second = [5, 6, 7, 8, 9, 10], [11, 12, 13]
    expected = [run_onnxruntime(path, make_feed(row))["output"][0] for row in (first, second)]
    assert_close(model.append(**make_feed(first[:4]))["output"][0], expected[0][:4])
    assert model.append(sequences=[9], last=0, **make_feed(second[:1]))["output"].shape == (1, 0, CONFIG.width)
    model.append(**make_feed([1] * 40))
    grown = model.cache_bytes
    model.rewind(4)
    assert (model.get_length(), model.get_length(9), model.get_length(1)) == (4, 1, 0)
    assert 0 < model.cache_bytes <= grown
    got = model.append(sequences=[9, 0], last=1, **make_feed(second[1:], first[4:]))["output"]
    assert_close(got, np.stack([expected[1][-1:], expected[0][-1:]]))
    assert sum(launch.seconds for launch in model.profile_append(**make_feed([1]))) > 0
    model.reset()
    assert (model.cache_bytes, model.get_length(9), model.get_taken()) == (0, 0, {"0": [], "1": []})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model.generate([[1] * 70], 12), "81 tokens, but the model has only 80 positions"),
        (lambda model: model.generate([[1], []], 1), "prompt 1 is empty"),
        (lambda model: model.generate([], 1), "at least one prompt"),
        (lambda model: model.generate([1, 2], 1), "one to a row or to a list"),
        (lambda model: model.generate(np.ones((1, 2)), 1), r"got float64\[1, 2\]"),
        (lambda model: model.generate([[64]], 1), "index 64 .* out of range"),
        (lambda model: model.generate([[1]], -1), "max_new_tokens of 0 or more"),
        (lambda model: model.generate([[1]], 1, temperature=-1), "temperature of 0 or more"),
        (lambda model: model.generate([[1]], 1, top_k=2**32), "top_k 4294967296 is out of range"),
        (lambda model: model.generate([[1]], 1, top_p=2), "top_p from 0 to 1"),
        (lambda model: model.generate([[1]], 1, min_p=2), "min_p from 0 to 1"),
        (lambda model: model.generate([[1]], 1, repetition_penalty=0), "repetition_penalty above 0"),
        (lambda model: model.generate([[1]], 1, source={"x": [1]}), r"source of the inputs \[\], got 'x'"),
        (lambda model: model.append(attention_mask=[[1]]), "'input_ids' cannot be left out"),
        (lambda model: model.generate([[1]], 2, on_token=lambda *_: model.reset()), "on_token cannot"),
        (lambda model: model.append(sequences=[0], **make_feed([1], [2])), "a sequence for each of 2 rows"),
        (lambda model: model.append(sequences=[1, 1], **make_feed([1], [2])), "listed twice"),
        (lambda model: model.append(last=2, **make_feed([1])), "'last' to be from 0 to 1"),
        (lambda model: model.append(**make_feed(1)), "expected shape"),
        (lambda model: model.rewind(3), "it has 0"),
    ],
)
def test_misuse(model, action, message):
    with pytest.raises(mod_mlir.Error, match=message):
        action(model)


def test_a_request_that_is_too_long_does_not_start(model):
    assert len(model.generate([[1] * 70], 11)[0]) == 81
    seen = []
    for count, culprit in ((12, 1), (2**63 - 1, 0)):
        with pytest.raises(mod_mlir.Error, match=f"prompt {culprit} with .* only 80 positions"):
            model.generate([[1], [1] * 70], count, on_token=lambda *_: seen.append(1))
    assert not seen and model.get_length() == 80


@pytest.mark.parametrize(("value", "where", "message"), [(np.nan, 5, "hold NaN"), (-np.inf, ..., "are all -inf")])
def test_logits_that_give_no_token(path, value, where, message, tmp_path):
    source, addend = onnx.load(path), np.zeros(CONFIG.vocabulary, "f4")
    addend[where] = value
    source.graph.initializer.append(onnx.numpy_helper.from_array(addend, "addend"))
    source.graph.node.append(onnx.helper.make_node("Add", ["output", "addend"], ["logits"]))
    source.graph.output[0].name = "logits"
    onnx.save(source, tmp_path / "m.onnx")
    model = mod_mlir.compile(tmp_path / "m.onnx", decode=True, threads=1)
    for temperature in (0, 1):
        with pytest.raises(mod_mlir.Error, match=f"the logits of sequence 0 after 8 tokens {message}"):
            model.generate(PROMPTS, 3, temperature=temperature)


def test_a_library_that_does_not_decode(dense):
    with pytest.raises(mod_mlir.Error, match="compiled without --decode"):
        mod_mlir.compile(dense).generate([[1]], 1)


def test_ctrl_c_ends_generation(model):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate(PROMPTS, 60, on_token=lambda *_: os.kill(os.getpid(), signal.SIGINT))
        assert model.get_length() <= len(PROMPTS[0]) + 1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
