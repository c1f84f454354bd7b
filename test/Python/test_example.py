"""examples/train_bytes.py, alone, in two processes and interrupted; and the model that it made for the demo."""

import filecmp
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import mod_mlir
import train_bytes
from harness import ROOT, assert_close, run_onnxruntime

SMALL = ["--layers=2", "--width=32", "--length=32", "--batch=6", "--capacity=0.25"]


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    words = np.random.default_rng(0).choice(["route", "skip", "every", "other", "block"], 2000)
    (tmp_path / "text.txt").write_text(" ".join(words))
    return str(tmp_path / "text.txt")


def load(folder):
    return torch.load(folder / "checkpoint.pt")


def test_two_processes_end_as_one_does(text, tmp_path):
    options = [*SMALL, "--steps=20", "--select=predictor"]
    train_bytes.main([text, str(tmp_path / "one"), *options])
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    command = [*torchrun, train_bytes.__file__, text, tmp_path / "two", *options]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    torch.testing.assert_close(load(tmp_path / "two")["module"], load(tmp_path / "one")["module"], rtol=0, atol=1e-5)


def test_a_killed_run_resumes(text, tmp_path, capsys):
    options, broken = [*SMALL, "--steps=300", "--every=7", "--dropout=0.1"], tmp_path / "broken"
    with subprocess.Popen([sys.executable, train_bytes.__file__, text, broken, *options]) as process:
        while process.poll() is None and not (broken / "checkpoint.pt").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and load(broken)["step"] < 300
    for folder in (broken, tmp_path / "unbroken"):
        train_bytes.main([text, str(folder), *options])
    torch.testing.assert_close(load(broken)["module"], load(tmp_path / "unbroken")["module"], rtol=0, atol=0)
    assert filecmp.cmp(broken / "model.onnx", tmp_path / "unbroken/model.onnx", shallow=False)

    printed = capsys.readouterr()
    assert printed.err.count("Resuming after step") == 1 and "300/300" in printed.err
    # A word is one of five, and has 5.8 bytes on average, so 0.4 bits per byte is the least possible.
    assert 0.35 < float(printed.out.split("select=threshold: ")[1].split()[0]) < 0.8
    with pytest.raises(SystemExit, match="of a run with other settings"):
        train_bytes.main([text, str(broken), *options, "--seed=1"])


@pytest.mark.parametrize(
    ("option", "message"), [("--width=40", "a multiple of 32"), ("--length=5000", r"text\.txt is too short")]
)
def test_bad_options(text, tmp_path, option, message):
    with pytest.raises(SystemExit, match=message):
        train_bytes.main([text, str(tmp_path / "run"), option])


def test_the_demos_model():
    path = ROOT / "examples/shakespeare.onnx"
    assert path.stat().st_size < 4_000_000
    ids = np.array([list(b"KING HENRY:\nWhat is the matter, my good lord? I will not speak to him of this.\n")])
    model = mod_mlir.compile(path)
    logits = model(input_ids=ids)["logits"]
    assert_close(logits, run_onnxruntime(path, {"input_ids": ids})["logits"])
    assert_close(model(input_ids=ids[:, :30])["logits"], logits[:, :30])
    assert torch.nn.functional.cross_entropy(torch.tensor(logits[0, :-1]), torch.tensor(ids[0, 1:])) < 1.5
