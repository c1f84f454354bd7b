"""Budgets of quality, styles of plan, and several processes on a GPU, on a small random reranker."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch

import mod_mlir
from harness import EMULATOR, assert_close, read_weights, run_onnxruntime
from mod_mlir._fit.data import Data
from mod_mlir._fit.draft import Draft
from mod_mlir._fit.lessons import Copying, teach
from mod_mlir._fit.options import Options
from mod_mlir._fit.plan import Finding, Plan, Style
from mod_mlir._fit.sources import open_source
from mod_mlir._fit.student import Student
from mod_mlir._fit.teacher import Teacher, Unit, call
from mod_mlir._tools import find_tool
from transformer import Config, Transformer, write

PASSAGES, SEPARATOR = 4, 100


class Reranker(Transformer):
    def forward(self):
        g, c = self.g, self.config
        types = g.Gather(g.weight(2, c.width, scale=1), "types")
        x = self.norm(g.Add(g.Gather(g.weight(c.vocabulary, c.width, scale=1), "input_ids"), types))
        for _ in range(c.layers):
            for sublayer in (self.attention, self.mlp):
                x = self.norm(g.Add(x, sublayer(x)))
        return g.linear(g.Gather(x, 0, axis=1), c.width, 1)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    config = Config("bert", layers=2, heads=2, hidden=64, positions=16)
    model = onnx.load(path := write(config, tmp_path_factory.mktemp("reranker") / "dense.onnx", Reranker))
    model.graph.input.append(onnx.helper.make_tensor_value_info("types", onnx.TensorProto.INT64, ["batch", "sequence"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", 1]))
    onnx.save(model, path)
    return path


def make_pairs(queries, seed):
    ids = np.random.default_rng(seed).integers(1, SEPARATOR, (queries, PASSAGES, 16))
    ids[..., :4], ids[..., 0], ids[..., [4, -1]] = ids[:, :1, :4], 0, SEPARATOR
    ids = ids.reshape(-1, 16)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "types": (np.arange(16) > 4) + 0 * ids}


def test_a_reranker_keeps_its_best_passages(dense, tmp_path):
    def fit(queries, **options):
        np.savez(tmp_path / "pairs.npz", **make_pairs(queries, 0))
        options |= {"data": tmp_path / "pairs.npz", "steps": 30, "rank": 4, "threads": 1, "quiet": True}
        return mod_mlir.fit(dense, tmp_path / "fitted.onnx", **options)

    with pytest.raises(mod_mlir.Error, match=r"the 18 queries that can be held back .* are too few to show 0\.97"):
        fit(200)
    result, fresh = fit(3000, quality=0.7, use="pruning"), make_pairs(3000, 1)
    assert result.widths
    assert result.quality.mean >= 0.7
    assert result.quality.size > 290
    assert f"same best passage for {result.quality} of {result.quality.size} held-back queries" in result.verdict
    assert result.verdict.startswith("Not worth it") == (result.speed_up < 1.1)
    expected, got = (
        run_onnxruntime(path, fresh)["output"].reshape(-1, PASSAGES).argmax(1)
        for path in (dense, tmp_path / "fitted.onnx")
    )
    assert result.quality.bound(-4) < (got == expected).mean() < min(result.quality.bound(4), 1)


@pytest.mark.parametrize("style", [Style(keys="routed"), Style(keys="separate", only="types", exempt=5 / 16)])
def test_a_style_ships_as_it_trained(style, dense, tmp_path, monkeypatch):
    monkeypatch.setattr("mod_mlir._fit.student.QUICK_PRECISION", None)
    teacher, generator = Teacher(dense, tmp_path, Options(data="", threads=1)), torch.Generator().manual_seed(0)
    capacities = {Unit(0, "mlp"): 0.75, Unit(1, "attention"): 0.5}
    survey = {unit: Finding(torch.randn(32, generator=generator), torch.ones(32), []) for unit in capacities}
    batches = [{name: torch.from_numpy(each) for name, each in make_pairs(8, i).items()} for i in range(30)]
    student = Student(Draft(teacher, survey, Plan(capacities, "threshold", style=style), batches), rank=2, seed=0)
    for lesson in teach(teacher, partial(call, teacher.dense), ((each, True) for each in batches)):
        student.learn(lesson, 0.9)
    teacher.write(student.get_passes(), tmp_path / "fitted.onnx")
    feed = make_pairs(32, 99)
    with torch.no_grad():
        found = student.run({name: torch.from_numpy(each) for name, each in feed.items()})
    assert_close(run_onnxruntime(tmp_path / "fitted.onnx", feed)["output"], found["output"].numpy())
    for unit, capacity in capacities.items():
        assert (found[f"mod.rows.{unit.block}"] >= 0).sum() / feed["types"].size == pytest.approx(capacity, abs=0.05)
    assert ("mod.separate.1.key.weight" in read_weights(tmp_path / "fitted.onnx")) == (style.keys == "separate")


def test_a_language_model_is_asked_to_copy(tmp_path):
    config, ids = Config(layers=1, heads=2, vocabulary=32), np.random.default_rng(0).integers(0, 32, (9, 64))
    np.savez(data := tmp_path / "ids.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    teacher = Teacher(write(config, tmp_path / "dense.onnx"), tmp_path, options := Options(data=data, threads=1))
    copying = Copying(teacher, Data.shuffle(open_source(data, teacher, options), 0), seed=0)
    assert copying.measure(partial(call, teacher.dense)) < 0.2
    assert copying.measure(lambda batch: {"output": torch.eye(32)[batch["input_ids"].roll(-1, 1)]}) == 1


def test_two_processes_on_the_emulator(dense, tmp_path):
    np.savez(tmp_path / "pairs.npz", **make_pairs(3, 0))
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --no-python"
    flags = "--data=pairs.npz --target=sm_80 --flops=0.6 --use=pruning --steps=2 --rank=2 --quiet -o fitted.onnx"
    settings = {"LD_LIBRARY_PATH": str(EMULATOR.parent), "MOD_PTXAS": "", "GLOO_SOCKET_IFNAME": "lo"}
    settings["MOD_EMULATOR_COUNTERS"] = str(tmp_path / "counters.json")
    command = [sys.executable, *launch.split(), find_tool("mod-fit"), dense, *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("after 2 steps") == 1
    assert np.isfinite(run_onnxruntime(tmp_path / "fitted.onnx", make_pairs(2, 1))["output"]).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counters.json", "fitted.onnx", "pairs.npz"]
