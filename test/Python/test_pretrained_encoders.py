"""from_pretrained on embedding models, classifiers and rerankers; and what is common to all kinds."""

import io
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import save_file

import mod_mlir
import repositories
from harness import run_onnxruntime
from mod_mlir._fit.command import main as mod_fit
from mod_mlir._pretrained.command import main as mod_infer
from repositories import WORDS, copy_with_onnx, update_json, write_json

DRAW = np.random.default_rng(0)
# Enough for several batches, and some that are too long.
TEXTS = [" ".join(DRAW.choice(WORDS, length)) for length in DRAW.integers(1, 40, 80)]


def load(folder):
    return mod_mlir.from_pretrained(folder, threads=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """With only safetensors."""
    folder = tmp_path_factory.mktemp("an embedder")
    return SimpleNamespace(folder=folder, model=repositories.save_embedder(folder))


@pytest.fixture
def folder(saved, tmp_path):
    return copy_with_onnx(saved.folder, tmp_path / "model")


def list_modules(folder, *kinds, **pooling):
    paths = ["", *(f"{i}_{kind}" for i, kind in enumerate(kinds, 1))]
    types = (f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds))
    write_json(folder / "modules.json", [{"path": path, "type": kind} for path, kind in zip(paths, types, strict=True)])
    write_json(folder / "1_Pooling/config.json", pooling)


def compute_tokens(saved, texts, length=32):
    tokenizer = repositories.make_word_tokenizer()
    inputs = (tokenizer(text, truncation=True, max_length=length, return_tensors="pt") for text in texts)
    with torch.no_grad():
        return [saved.model(**each)[0][0] for each in inputs]


def test_safetensors_are_exported_once_and_again_if_they_change(saved, monkeypatch, tmp_path):
    model = load(saved.folder)
    expected = torch.stack([rows.mean(0) for rows in compute_tokens(saved, TEXTS)])
    np.testing.assert_allclose(model.encode(iter(TEXTS)), expected, atol=1e-5)
    assert model.encode(TEXTS[0]).shape == (32,) and model.encode([]).shape == (0, 32)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert (load(saved.folder).encode(TEXTS) == model.encode(TEXTS)).all()
    with pytest.raises(mod_mlir.Error, match="text 1: expected a string, got None"):
        model.encode(["w1", None])
    with pytest.raises(mod_mlir.Error, match="is an embedding model, so it can encode, but not chat"):
        model.chat([])

    def fake(repository, task, made):
        shutil.copytree(copy_with_onnx(saved.folder, tmp_path / "own") / "onnx", made, dirs_exist_ok=True)

    changing = shutil.copytree(saved.folder, tmp_path / "changing")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "onnxscript")
        patch.setattr("mod_mlir._pretrained.pytorch.export_task", fake)
        load(changing)
    load(changing)
    os.utime(changing / "model.safetensors", (0, 0))
    with pytest.raises(mod_mlir.Error, match=r"exporting it needs PyTorch: pip install 'mod-mlir\[torch\]'"):
        load(changing)


def test_pooling_prompts_and_length_are_the_repositorys(saved, folder):
    modes = ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    list_modules(folder, "Pooling", pooling_mode=modes, include_prompt=False)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12, "do_lower_case": True})
    prompts = {"prompts": {"query": "w1 w2 ", "other": "w3 "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    model = load(folder)
    for name, skipped in ((None, 3), ("other", 2)):
        got = model.encode([text.upper() for text in TEXTS[:9]], prompt_name=name)
        texts = [prompts["prompts"][name or "query"] + text for text in TEXTS[:9]]
        for vector, rows in zip(got, compute_tokens(saved, texts, 12), strict=True):
            places, rows = torch.arange(1.0, len(rows) + 1)[skipped:], rows[skipped:]
            parts = rows[0], rows.amax(0), rows.sum(0) / len(rows) ** 0.5, places @ rows / places.sum(), rows[-1]
            np.testing.assert_allclose(vector, torch.cat(parts), atol=3e-5)
    with pytest.raises(mod_mlir.Error, match=r"has no prompt 'x', only \['query', 'other'\]"):
        model.encode("w1", prompt_name="x")


def test_modules_follow_the_pooling(saved, folder):
    list_modules(folder, "Pooling", "Dense", "LayerNorm", "Normalize", pooling_mode_cls_token=True)
    dense, norm = torch.nn.Linear(32, 8), torch.nn.LayerNorm(8)
    torch.nn.init.normal_(norm.weight)
    for path, stem, module in (("2_Dense", "linear", dense), ("3_LayerNorm", "norm", norm)):
        write_json(folder / path / "config.json", {"activation_function": "torch.nn.modules.activation.GELU"})
        save_file(module.state_dict(prefix=f"{stem}."), folder / path / "model.safetensors")
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 6})
    first = torch.stack([rows[0] for rows in compute_tokens(saved, TEXTS[:9])])
    expected = torch.nn.functional.normalize(norm(torch.nn.functional.gelu(dense(first))))[:, :6]
    np.testing.assert_allclose(load(folder).encode(TEXTS[:9]), expected.detach(), atol=2e-5)


def test_a_classifier_gives_what_the_pipeline_does(tmp_path, capsys):
    reference = repositories.save_classifier(tmp_path)
    for problem in (None, "multi_label_classification"):
        reference.config.problem_type = problem
        update_json(tmp_path / "config.json", problem_type=problem)
        pipeline = transformers.pipeline("text-classification", reference, tokenizer=repositories.make_word_tokenizer())
        expected = [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in pipeline(TEXTS[:20])]
        assert load(tmp_path).classify(TEXTS[:20]) == expected and expected[0]["label"] == "yes"
    with mock.patch("sys.stdin", io.StringIO("\r\n".join(TEXTS[:3]))):
        assert mod_infer([str(tmp_path), "--threads=1"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected[:3]
    with pytest.raises(mod_mlir.Error, match="has 3 labels, so it can classify; ranking needs a single score"):
        load(tmp_path).rank("w1", ["w2"])


def test_a_reranker_applies_its_activation(tmp_path, capsys):
    reference, passages = repositories.save_reranker(tmp_path), TEXTS[:12]
    options = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "pt"}
    logits = reference(**repositories.make_word_tokenizer()(["w1 w2"] * 12, passages, **options)).logits[:, 0].detach()
    for scores in (logits.sigmoid(), logits):
        order = scores.argsort(descending=True).tolist()
        expected = [{"corpus_id": i, "score": pytest.approx(scores[i].item(), abs=1e-5)} for i in order]
        assert load(tmp_path).rank("w1 w2", passages) == expected
        update_json(tmp_path / "config.json", sentence_transformers={"activation_fn": "torch.nn.Identity"})
    assert mod_infer([str(tmp_path), "--query=w1 w2", *passages]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    for flag, message in (("--quiet", "is a reranker: give --query"), ("--seed=1", "option '--seed' does not apply")):
        assert mod_infer([str(tmp_path), "w1", flag]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", [], "cannot read config.json of .*: expected a dict"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "is a BertForTokenClassification, which is"),
        ("config.json", {"architectures": ["OwnModel"]}, "which transformers lacks; its own code is never run"),
        ("config.json", {"num_hidden_layers": 3}, "lacks 16 of the weights of a BertModel"),
        ("model.safetensors", None, "has neither onnx/model.onnx nor model.safetensors"),
        ("model.safetensors", "garbage", "cannot export .* to ONNX"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("modules.json", [{"type": "own.Transformer"}], "has the module own.Transformer"),
        ("sentence_bert_config.json", {"query_length": 8}, "has the setting 'query_length'"),
    ],
)
def test_what_cannot_be_followed_is_named(saved, tmp_path, file, contents, message):
    path = shutil.copytree(saved.folder, tmp_path / "model") / file
    if contents is None:
        path.unlink()
    else:
        write_json(
            path, json.loads(path.read_text()) | contents if path.exists() and type(contents) is dict else contents
        )
    with pytest.raises(mod_mlir.Error, match=message):
        load(path.parent)


def test_a_repositorys_code_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    update_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    update_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own"] * 2})
    with pytest.raises(mod_mlir.Error, match="needs the repository's own code, which is never run"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` under any name, into a cache of links to blobs, as the client does."""
    snapshot, blobs, fetched = tmp_path / "snapshots" / ("0" * 40), tmp_path / "blobs", []
    files = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]

    def download(name, file, revision):
        fetched.append(file)
        for each in (blobs, (snapshot / file).parent):
            each.mkdir(parents=True, exist_ok=True)
        (snapshot / file).symlink_to(shutil.copy(folder / file, blobs / str(len(fetched))))

    listed = [SimpleNamespace(path=each) for each in (*files, "model.safetensors", "onnx/model_int8.onnx", "own.py")]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot))
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listed)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return SimpleNamespace(files=files, fetched=fetched)


def test_a_name_downloads_only_what_runs(hub, folder):
    for _ in range(2):
        assert (load("someone/model").encode(TEXTS) == load(folder).encode(TEXTS)).all()
        assert sorted(hub.fetched) == sorted(hub.files)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("hf_hub_download", errors.GatedRepoError("401", response=mock.MagicMock()), "is gated: accept its terms"),
        ("snapshot_download", errors.RepositoryNotFoundError("401", response=mock.MagicMock()), "nor a model on the"),
        ("snapshot_download", errors.LocalEntryNotFoundError("offline\nadvice"), "did not give it: offline"),
    ],
)
def test_the_hubs_refusal_is_one_line(hub, monkeypatch, capsys, function, error, message):
    monkeypatch.setattr(huggingface_hub, function, mock.Mock(side_effect=error))
    assert mod_infer(["someone/model", "w1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: someone/model ") and message in line


def test_its_own_onnx_runs_without_pytorch(folder):
    script = "import sys; sys.modules['torch'] = None; from mod_mlir._pretrained.command import main; sys.exit(main())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script, folder, "w1 w2"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout) == load(folder).encode("w1 w2").tolist()


def fit_folder(folder, target, *flags):
    (data := folder.parent / "texts.txt").write_text("\n".join(TEXTS))
    return mod_fit([str(folder), f"--data={data}", "--threads=1", "--quiet", "-o", str(target), *flags])


def test_a_fitted_folder_is_a_model_like_the_original(folder, tmp_path):
    list_modules(folder, "Pooling", "Normalize", pooling_mode="mean")
    kept = {each.relative_to(folder) for each in folder.rglob("*") if each.suffix != ".data"}
    (folder / "private.json").write_text("{}")
    assert fit_folder(folder, tmp_path / "fitted", "--flops=0.9", "--steps=2", "--rank=0") == 0
    assert {each.relative_to(tmp_path / "fitted") for each in (tmp_path / "fitted").rglob("*")} == kept
    assert sorted(each.name for each in tmp_path.iterdir()) == ["fitted", "model", "texts.txt"]
    model = load(tmp_path / "fitted")
    feed = dict(model.tokenizer(TEXTS[:1], truncation=True, max_length=32, return_tensors="np"))
    mean = run_onnxruntime(tmp_path / "fitted/onnx/model.onnx", feed)["last_hidden_state"][0].mean(0)
    np.testing.assert_allclose(model.encode(TEXTS[0]), mean / np.linalg.norm(mean), atol=1e-5)
    assert 0.8 < (model.encode(TEXTS) * load(folder).encode(TEXTS)).sum(1).mean() < 1 - 1e-5


@pytest.mark.parametrize("is_there", [False, True])
def test_a_folder_is_neither_clobbered_nor_half_written(folder, tmp_path, monkeypatch, capsys, is_there):
    target, runs = tmp_path / "fitted", []
    if is_there:
        target.mkdir()

    def fit_file(source, written, options):
        checkpoint = written.with_name("model.onnx.checkpoint")
        runs.append((options.pooling, options.length, checkpoint.exists()))
        if len(runs) == 1:
            raise mod_mlir.Error("it failed")
        checkpoint.touch()
        if len(runs) == 2:
            raise KeyboardInterrupt
        checkpoint.rename(written)
        options.report.touch()
        return mod_mlir.FitResult(1, 0, "loss", {}, 0, [], [])

    monkeypatch.setattr("mod_mlir._fit._fit_file", fit_file)
    list_modules(folder, "Pooling", pooling_mode_lasttoken=True)
    flags = "--flops=0.5", f"--report={target}/report.html"
    assert fit_folder(folder, target, *flags) == 1
    assert list(tmp_path.glob("fitted*/**/")) == [target] * is_there
    assert fit_folder(folder, target, *flags) == 1
    assert target.exists() == is_there and not (target / "onnx").exists()
    assert fit_folder(folder, target, *flags) == 0
    assert runs == [("last", 32, False), ("last", 32, False), ("last", 32, True)]
    assert all((target / each).exists() for each in ("config.json", "onnx/model.onnx", "report.html"))
    assert not list(tmp_path.rglob("*partial"))
    capsys.readouterr()
    for taken in (target, folder, tmp_path / "texts.txt"):
        assert fit_folder(folder, taken, *flags) == 1
        assert "it exists, and is not an empty folder" in capsys.readouterr().err
