"""mod-fit from end to end, on small random models."""

import json
import os
import random
import re
import signal
import subprocess
import time
from html.parser import HTMLParser

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import mod_mlir
from harness import assert_close, assert_refused, rewrite, run_onnxruntime
from mod_mlir._fit.command import main
from mod_mlir._fit.options import Options
from mod_mlir._fit.sources import open_source
from mod_mlir._fit.teacher import Teacher, call
from mod_mlir._tools import find_tool, run_tool
from mod_mlir.torch._export import export
from transformer import Config, make_inputs, write

HOSTILE = "<script>alert(1)</script>"
WORDS = ["[UNK]", HOSTILE, *(f"w{i}" for i in range(Config.vocabulary - 2))]
SMALL = {"layers": 2, "heads": 2, "hidden": 64, "positions": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A decoder, an encoder, a tokenizer and some text."""
    folder, draw = tmp_path_factory.mktemp("a fit"), random.Random(0)
    write(Config("gpt2", **SMALL), folder / "decoder.onnx")
    write(Config("bert", **SMALL), folder / "encoder.onnx")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "tokenizer")
    rows = [" ".join([HOSTILE, *draw.choices(WORDS[2:], k=draw.randrange(4, 30))]) for _ in range(900)]
    (folder / "text.txt").write_text("\n".join(rows))
    (folder / "<b>.txt").write_text("w1 w1 w1\n" * 500)
    return folder


def fit_text(folder, model, target, **options):
    given = {"data": folder / "text.txt", "tokenizer": folder / "tokenizer", "length": 32, "threads": 1, "rank": 4}
    return mod_mlir.fit(folder / model, target, quiet=True, **given | options)


def measure_kl(dense, routed, feed):
    expected, got = (
        torch.from_numpy(run_onnxruntime(path, feed)["output"]).log_softmax(-1) for path in (dense, routed)
    )
    return float((expected.exp() * (expected - got)).sum(-1).mean())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_a_decoder_meets_its_budget_and_generates(folder, tmp_path, monkeypatch):
    # Whether a random model's routers collapse is luck. test_fit_parts.py has the rule.
    monkeypatch.setattr("mod_mlir._fit.review.find_collapses", lambda _, where: [f"collapsed on {where}"])
    dense, fitted, feed = folder / "decoder.onnx", tmp_path / "fitted.onnx", make_inputs([32] * 32)
    report = {"report": tmp_path / "report.html", "second_data": folder / "<b>.txt"}
    result = fit_text(folder, "decoder.onnx", fitted, flops=0.7, steps=60, **report)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fitted.onnx", "report.html"]
    assert result.flops == pytest.approx(0.7, abs=0.02)
    counted = json.loads(run_tool("mod-opt", fitted, "--mod-report=format=json sequence=32"))["total"]
    whole = json.loads(run_tool("mod-opt", dense, "--mod-report=format=json sequence=32"))["total"]
    assert counted["routed_flops"] / whole["dense_flops"] == pytest.approx(0.7, abs=0.02)
    assert result.widths

    loss = measure_kl(dense, fitted, feed)
    assert loss == pytest.approx(result.loss, rel=0.3)
    model = mod_mlir.compile(fitted, decode=True, threads=1)
    assert_close(model(**feed)["output"], run_onnxruntime(fitted, feed)["output"])
    assert model.generate(feed["input_ids"][:2, :5], 3).shape == (2, 8)

    # Without adapters it is worse, and keeps the model's own weights.
    bare = fit_text(folder, "decoder.onnx", tmp_path / "bare.onnx", flops=0.7, steps=0, rank=0)
    assert bare.capacities
    assert not bare.widths
    assert loss < 0.85 * measure_kl(dense, tmp_path / "bare.onnx", feed)
    for name, path in (("before", dense), ("after", tmp_path / "bare.onnx")):
        rewrite(path, "unused.mlir", f"--mod-save-weights=file={tmp_path / name}")
    before, after = load_file(tmp_path / "before"), load_file(tmp_path / "after")
    assert all(torch.equal(each, after[name]) for name, each in before.items())

    page = Page((tmp_path / "report.html").read_text())
    assert HOSTILE in page.texts
    assert not page.tags & {"script", "b", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert {
        result.verdict,
        "Held-back text, cut to 96 tokens",
        "Same next token",
        "Dense, int8",
        "Fitted, int8",
    } <= set(page.texts)
    assert result.warnings[:2] == ["collapsed on held-back data", f"collapsed on {folder}/<b>.txt"]
    assert all(f"Warning: {each}." in page.texts for each in result.warnings)


def test_text_reaches_inputs_of_any_name(folder, tmp_path):
    """Here each is named for what the other does."""
    names = {b"input_ids": b"word_mask", b"attention_mask": b"real_input_ids"}
    model = (folder / "encoder.onnx").read_bytes()
    (tmp_path / "odd.onnx").write_bytes(re.sub(b"|".join(names), lambda found: names[found[0]], model))
    options = Options(data=folder / "text.txt", tokenizer=folder / "tokenizer", pooling="mean", flops=0.5, threads=1)
    teacher = Teacher(tmp_path / "odd.onnx", tmp_path, options)
    source = open_source(options.data, teacher, options)
    batch = source.collate([0, 1])
    assert source.lengths[0] != source.lengths[1]
    assert batch["real_input_ids"].sum(1).tolist() == source.lengths[:2]
    assert batch["word_mask"].max() > 1
    batches = [batch, source.collate([0]), source.collate([1])]
    both, *apart = (teacher.objective.get_rows(call(teacher.dense, each), each) for each in batches)
    assert_close(both.numpy(), torch.cat(apart).numpy())


@pytest.mark.parametrize("pooling", [None, "last"])
def test_chats_go_through_the_template(pooling, folder, tmp_path):
    """w0 begins a sequence, and is written by both the template and the tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    begin = tokenizers.processors.TemplateProcessing(single="w0 $A", special_tokens=[("w0", WORDS.index("w0"))])
    tokenizer.backend_tokenizer.post_processor = begin
    tokenizer.chat_template = "w0 {% for m in messages %}{{ {'user': 'w1'}[m.role] }} {{ m.content }} w2 {% endfor %}"
    tokenizer.save_pretrained(tmp_path / "chat")
    chats = [{"messages": [{"role": "user", "content": word}]} for word in ("w7", "w8", "w7")]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    options = {"data": data, "flops": 0.5, "length": 8, "pooling": pooling, "threads": 1}
    teacher = Teacher(folder / "decoder.onnx", tmp_path, Options(**options))
    source = open_source(data, teacher, Options(**options, tokenizer=tmp_path / "chat"))
    assert " ".join(source.name_tokens(0)) == ("w0 w1 w7 w2" if pooling else "w0 w1 w7 w2 w0 w1 w8 w2")
    assert ("dropped 1 (1 repeating another)" if pooling else "read 3 chats") in source.summary
    with pytest.raises(
        mod_mlir.Error, match=r"chats\.jsonl:1: cannot apply the tokenizer's chat template: it has none"
    ):
        open_source(data, teacher, Options(**options, tokenizer=folder / "tokenizer"))


@pytest.mark.parametrize("quiet", [False, True])
def test_the_command_says_what_it_read(quiet, folder, tmp_path, monkeypatch, capsys):
    """Under any names, and in no form that a terminal would obey. Its outputs are links to private files."""
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"-@[1] 100% \xe9\x1b")
    links = [tmp_path / f"{name} out.onnx", *([] if quiet else [tmp_path / f"{name}.html"])]
    for link in links:
        (tmp_path / f"private{link.suffix}").touch(0o600)
        link.symlink_to(f"private{link.suffix}")
    os.symlink(folder / "encoder.onnx", f"{name}.onnx")
    rows = ["Title", "n;Text", "0;\x1b[2J <b>", "1;", *(f"{i};w1 w2 w{i}" for i in range(20))]
    (tmp_path / f"{name}.csv").write_text("\n".join(rows))
    flags = [f"--tokenizer={folder}/tokenizer", "--flops=0.8", "--pooling=mean", "--steps=0", "--rank=0", "--threads=1"]
    more = ["--quiet"] if quiet else [f"--report={name}.html"]
    assert main([f"./{name}.onnx", f"--data={name}.csv", "-o", f"./{name} out.onnx", *flags, *more]) == 0
    assert all(link.is_symlink() and link.stat().st_size and link.stat().st_mode & 0o777 == 0o600 for link in links)
    told = (
        r"-@[1] 100% \udce9\x1b.csv: read 21 rows from the column 'Text', and dropped 2 (1 above the header, "
        r"1 without text). The first sample is '\x1b[2J <b>'"
    )
    printed = "".join(capsys.readouterr())
    assert printed.count(told) == 1
    assert "\x1b" not in printed
    assert quiet or told in Page((tmp_path / f"{name}.html").read_text()).texts


def test_an_embedder_keeps_within_its_loss(folder, tmp_path):
    options = {"max_loss": 0.02, "pooling": "mean", "steps": 30}
    result = fit_text(folder, "encoder.onnx", tmp_path / "fitted.onnx", **options)
    assert result.loss_name == "1 - cosine"
    assert 0.008 < result.loss < 0.026
    assert result.flops < 0.95


def test_an_interrupted_fit_ends_as_an_unbroken_one(folder, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **make_inputs([20, 9, 14] * 100, left=True))

    def get_arguments(name, flops=0.5):
        # With time to spare, so that a busy machine cuts no stage short.
        flags = f"--flops={flops} --pooling=last --steps=60 --minutes=600 --rank=4 --threads=1 --quiet".split()
        return [str(folder / "decoder.onnx"), f"--data={tmp_path}/data.npz", "-o", str(tmp_path / name), *flags]

    checkpoint = tmp_path / "broken.onnx.checkpoint"
    with subprocess.Popen([find_tool("mod-fit"), *get_arguments("broken.onnx")], stderr=subprocess.PIPE) as process:
        # The first checkpoint holds only the survey, and the later ones the adapters.
        while not (checkpoint.exists() and b"mod.adapter" in checkpoint.read_bytes()):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert b"error: interrupted" in process.communicate()[1]
    assert process.returncode == 1
    assert not (tmp_path / "broken.onnx").exists()

    assert main(get_arguments("broken.onnx", flops=0.6)) == 1
    assert "is from a fit of another model, data or options" in capsys.readouterr().err
    assert main(get_arguments("broken.onnx")) == main(get_arguments("whole.onnx")) == 0
    assert (tmp_path / "broken.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()
    assert "keep_last = 1" in run_tool("mod-opt", tmp_path / "whole.onnx")
    assert not checkpoint.exists()


def test_images_are_trained_however_few_the_minutes(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=4, **sizes))
    export(model.eval(), {"pixel_values": torch.randn(2, 3, 16, 16)}, tmp_path / "vit.onnx", dropout=False)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    (tmp_path / "images" / "a class").mkdir(parents=True)
    (tmp_path / "images" / "._hidden.png").write_text("not a picture")
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 20, 30, 3), np.uint8)):
        Image.fromarray(pixels).convert(["RGB", "L", "RGBA"][i % 3]).save(tmp_path / "images" / "a class" / f"{i}.PNG")

    def fit():
        options = {"processor": tmp_path, "flops": 0.6, "minutes": 0.001, "rank": 4, "threads": 1, "quiet": True}
        options["select"] = "topk"  # It never exceeds the budget.
        return mod_mlir.fit(tmp_path / "vit.onnx", tmp_path / "fitted.onnx", data=tmp_path / "images", **options)

    result = fit()
    assert result.steps == 48
    assert "the fit took longer than --minutes, which left too little time to train" in result.warnings
    assert result.flops <= 0.6
    (tmp_path / "images" / "bad.jpg").write_text("not a picture")
    with pytest.raises(mod_mlir.Error, match=r"cannot read the image .*bad\.jpg"):
        fit()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--flops=0.5 --quality=0.9", "expected at most one of the options '--quality', '--speed-up', '--flops'"),
        ("--quality=95", "option '--quality': expected a number above 0 and below 1, got '95.0'"),
        ("--speed-up=0.5", "option '--speed-up': expected a number above 1"),
        ("--use=pruning --rank=0", "option '--use'"),
        ("--flops=1.5", "option '--flops': expected a number above 0 and below 1, got '1.5'"),
        ("--flops=nan", "option '--flops'"),
        ("--flops=much", "--flops: invalid float value"),
        ("--flops=0.5 --rank=-1", "option '--rank'"),
        ("--flops=0.5 --column=a,b,c", "option '--column'"),
        ("--flops=0.5 --separator=ab", "option '--separator'"),
        ("--flops=0.5 --separator=none --column=a", "option '--column' needs columns"),
        ("--flops=0.5 --encoding=klingon", "option '--encoding'"),
        ("--flops=0.5 --encoding=base64", "option '--encoding'"),
        ("--flops=0.5 --second-data=text.txt", "needs --report"),
    ],
)
def test_bad_flags(flags, message):
    assert_refused(f"mod-fit model.onnx --data=text.txt -o out.onnx {flags}", message)


def test_bad_files(folder, tmp_path):
    def refuse(message, model="decoder.onnx", target=tmp_path / "out.onnx", **options):
        with pytest.raises(mod_mlir.Error, match=message):
            fit_text(folder, model, target, **{"flops": 0.5} | options)

    refuse(r"cannot read .*absent\.onnx", model="absent.onnx")
    refuse("the fit uses that file already", target=folder / "decoder.onnx")
    refuse("the fit uses that file already", report=folder / "text.txt")
    (notes := tmp_path / "notes.txt").write_text("mine")
    refuse("it would replace another kind of file", report=notes)
    refuse("that is the name of another kind of file", report=tmp_path / "other.onnx")
    refuse("expected a name that ends in", target=tmp_path / "out.so")
    refuse("a folder that can be written", target=tmp_path / "absent" / "out.onnx")
    mod_mlir.convert(folder / "decoder.onnx", tmp_path / "routed.onnx")
    refuse("is routed already", model=tmp_path / "routed.onnx")
    refuse("option '--output-name'", output_name="logits")
    refuse("needs the option '--tokenizer'", tokenizer=None)
    refuse("option '--tokenizer': cannot load", tokenizer=tmp_path)
    refuse("should hold images", data=tmp_path)
    np.savez(tmp_path / "a.npz", input_ids=np.zeros((4, 8), int))
    refuse("has no array for the input 'attention_mask'", data=tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", input_ids=np.zeros((4, 8)), attention_mask=np.ones((4, 8), int))
    refuse(r"expected 'input_ids' to be int64\[-1, -1\], got float64\[4, 8\]", data=tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", **make_inputs([8]))
    refuse("too few samples", data=tmp_path / "a.npz")
    (short := tmp_path / "short.txt").write_text("w1 w2 w3")
    refuse(r"short\.txt is too short to give a sample", second_data=short, report=tmp_path / "report.html", steps=0)
    (tmp_path / "link.onnx").symlink_to(notes)
    refuse("it would replace another kind of file", target=tmp_path / "link.onnx", steps=0, rank=0, pooling="last")
    assert notes.read_text() == "mine"
    (tmp_path / "out.onnx.checkpoint").write_bytes(b"X\x01\0\0\0\xff")
    refuse("is damaged, or is not a checkpoint")
    assert not (tmp_path / "out.onnx").exists()
