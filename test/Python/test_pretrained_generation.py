"""generate and chat, against transformers."""

import io
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import mod_mlir
import repositories
from harness import run_onnxruntime
from mod_mlir._pretrained.command import main as mod_infer
from mod_mlir._pretrained.replies import Reply, stream_reply
from repositories import copy_with_onnx, update_json

TEXTS = ["Once upon a time", "é", "A much longer text than the others are", "Once more"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def open_saved(save, folder):
    return SimpleNamespace(folder=folder, reference=save(folder), model=mod_mlir.from_pretrained(folder, threads=1))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return open_saved(repositories.save_chat_model, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return open_saved(repositories.save_bart, tmp_path_factory.mktemp("bart"))


def expect(saved, text, **settings):
    ids = saved.model.tokenizer(text, return_tensors="pt")["input_ids"]
    tokens = saved.reference.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0]
    new = tokens[1 if saved.reference.config.is_encoder_decoder else ids.shape[1] :].tolist()
    if new[-1] in settings.get("eos_token_id", ()):
        new.pop()
    return saved.model.tokenizer.decode(new, skip_special_tokens=True)


def expect_reply(saved, messages, count):
    text = saved.model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return expect(saved, text, max_new_tokens=count)


ASCII = {"suppress_tokens": list(range(97, 259))}


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_greedy_text_is_that_of_transformers(request, kind):
    saved, endings, results = request.getfixturevalue(kind), {"eos_token_id": list(range(3, 50))}, []
    for settings in (
        {"max_new_tokens": 24},
        {"max_length": 48},
        {"max_new_tokens": 24, "repetition_penalty": 1.5, "begin_suppress_tokens": list(range(3, 80))},
        {"max_new_tokens": 24, "no_repeat_ngram_size": 2, "suppress_tokens": list(range(12, 259))},
        {"max_new_tokens": 24, "forced_eos_token_id": None, **endings},
        {"max_new_tokens": 24, "forced_eos_token_id": None, "min_new_tokens": 5, **endings},
        {"max_new_tokens": 8, "forced_bos_token_id": 70},
    ):
        results.append(saved.model.generate(TEXTS, **ASCII | settings))
        assert results[-1] == [expect(saved, text, **ASCII | settings) for text in TEXTS], settings
        assert saved.model.generate(TEXTS[0], **ASCII | settings) == results[-1][0]
    assert len(set(results[0])) > 1 and len(set(map(tuple, results))) == len(results)


def test_the_export_continues_from_its_cache_in_onnxruntime(llama, tmp_path):
    path, ids = copy_with_onnx(llama.folder, tmp_path / "model") / "onnx/model.onnx", np.arange(5, 14)[None]
    past = {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 16), "f4") for kind in ("key", "value")}
    for start, end in ((0, 8), (8, 9)):
        places = {"attention_mask": np.ones((1, end), "i8"), "position_ids": np.arange(start, end)[None]}
        outputs = run_onnxruntime(path, {"input_ids": ids[:, start:end]} | places | past)
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
    np.testing.assert_allclose(outputs["logits"], llama.reference(torch.tensor(ids)).logits[:, 8:].detach(), atol=1e-4)


def test_a_chat_keeps_its_cache(llama):
    model, messages = llama.model, list(MESSAGES)
    reply = model.chat(messages, max_new_tokens=12)
    assert reply == expect_reply(llama, messages, 12)
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "And?"}]
    with mock.patch.object(model._decoder, "generate", wraps=model._decoder.generate) as spy:
        assert "".join(model.chat(messages, max_new_tokens=12, stream=True)) == expect_reply(llama, messages, 12)
    assert spy.call_args.kwargs["reuse"]
    messages[1] = {"role": "user", "content": "Something else"}
    assert model.chat(messages, max_new_tokens=12) == expect_reply(llama, messages, 12)


def test_a_stop_string_ends_the_text_before_it(llama):
    whole = llama.model.generate(TEXTS[0], max_new_tokens=30, **ASCII)
    settings = ASCII | {"max_new_tokens": 30, "stop_strings": [whole[10:14], whole[3:5] + "\n"]}
    assert llama.model.generate(TEXTS[0], **settings) == whole[:10]
    assert llama.model._decoder.get_length() == len(TEXTS[0]) + 13
    pieces = list(llama.model.generate(TEXTS[0], stream=True, **settings))
    assert "".join(pieces) == whole[:10] and len(pieces) > 5


def test_pieces_are_whole_characters_and_stop_with_their_reader():
    tokenizer, sampling = repositories.make_byte_tokenizer(), SimpleNamespace(stop_tokens=[], stop_strings=[])
    tokens, answers, is_closed, is_done = tokenizer("aé😀")["input_ids"], [], threading.Event(), threading.Event()

    def run(take):
        answers.extend(take(0, token) for token in tokens)
        is_closed.wait(10)
        answers.append(take(0, tokens[0]))
        is_done.set()

    pieces = stream_reply(Reply(tokenizer, sampling), run)
    assert [next(pieces) for _ in range(3)] == ["a", "é", "😀"]
    pieces.close()
    is_closed.set()
    assert is_done.wait(10) and not any(answers[:-2]) and answers[-1]


def test_the_repositorys_settings_hold_until_they_are_overridden(llama, tmp_path):
    folder, greedy = copy_with_onnx(llama.folder, tmp_path / "model"), expect(llama, "a", max_new_tokens=16, **ASCII)
    settings = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 16, "num_beams": 4}
    update_json(folder / "generation_config.json", **settings, **ASCII)
    model = mod_mlir.from_pretrained(folder, threads=1)
    with pytest.raises(mod_mlir.Error, match="model's setting num_beams=4 is not supported; give num_beams=1"):
        model.generate("a", stream=True)
    drawn = [model.generate("a", num_beams=1, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] and len({greedy, *drawn}) == 3
    for narrow in ({"do_sample": False}, {"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
        assert model.generate("a", num_beams=1, **narrow) == greedy
    assert llama.model.generate("a", temperature=2.0, seed=1, max_new_tokens=16, **ASCII) == drawn[0]


def test_the_last_position_ends_a_text(llama):
    assert len(llama.model.generate("a" * 120, min_new_tokens=50, suppress_tokens=[0, 1, *range(97, 259)])) == 9
    with pytest.raises(mod_mlir.Error, match=r"the text has 129 tokens, and .* takes at most 128"):
        llama.model.generate("a" * 129)


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        ("Hello", {}, "expected a list of messages"),
        ([{"role": "user"}], {}, "each with a 'role' and a 'content'"),
        (MESSAGES, {"max_tokens": 3}, "there is no setting 'max_tokens'"),
        (MESSAGES, {"top_p": 2}, "setting 'top_p': expected a number from 0 to 1, got 2"),
        (MESSAGES, {"temperature": 1, "typical_p": 0.5}, "the setting typical_p=0.5 is not supported"),
    ],
)
def test_a_bad_request_is_refused(llama, messages, settings, message):
    with pytest.raises(mod_mlir.Error, match=message):
        llama.model.chat(messages, **settings)


def test_the_command_holds_a_conversation(llama, capsys):
    flags = [
        str(llama.folder),
        "--threads=1",
        "--max-new-tokens=6",
        f"--set=suppress_tokens={ASCII['suppress_tokens']}",
    ]
    with mock.patch("sys.stdin", io.StringIO("Hello\n\nAnd?\n")):
        assert mod_infer([*flags, "--system=Be brief."]) == 0
    first, second = capsys.readouterr().out.splitlines()
    later = [*MESSAGES, {"role": "assistant", "content": first}, {"role": "user", "content": "And?"}]
    assert [first, second] == [llama.model.chat(each, max_new_tokens=6, **ASCII) for each in (MESSAGES, later)]
    assert mod_infer([*flags, "--raw", "a"]) == 0
    assert capsys.readouterr().out == expect(llama, "a", max_new_tokens=6, **ASCII) + "\n"
