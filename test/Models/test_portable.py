"""One library for every x86-64 processor with AVX2."""

import shutil
import subprocess

import numpy as np
import pytest

import mod_mlir
from harness import FEATURES, build, save_inputs
from mod_mlir._tools import compile_to_cache, find_tool, run_tool
from transformer import Config, make_inputs, write

FEED = make_inputs([23, 5])
WIDEST = "avx512" if "avx512vl" in FEATURES else "avx2"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = write(Config("bert", layers=1), tmp_path_factory.mktemp("portable") / "model.onnx")
    run_tool("mod-compile", path, "--precision=int8", "-o", path.with_name("any.so"))
    return path.with_name("any.so")


def run_own_build(library, cpu):
    return build(library.with_name("model.onnx"), "--precision=int8", f"--cpu={cpu}")(**FEED)["output"]


@pytest.mark.parametrize("limit", dict.fromkeys(["", "avx2", WIDEST]))
def test_it_runs_what_a_build_for_the_processor_would(library, limit, monkeypatch):
    monkeypatch.setenv("MOD_CPU", limit)
    model = mod_mlir.load(library)
    assert model.target == (limit or WIDEST)
    np.testing.assert_array_equal(model(**FEED)["output"], run_own_build(library, limit or "native"))


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_it_runs_on_haswell(library, tmp_path):
    save_inputs(tmp_path, FEED)
    command = [find_tool("mod-run"), library, f"--inputs={tmp_path}", f"--outputs={tmp_path / 'out'}"]
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", *command], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/output.npy"), run_own_build(library, "avx2"))


def test_refusals(library, monkeypatch):
    monkeypatch.setenv("MOD_CPU", "sse")
    with pytest.raises(mod_mlir.Error, match="MOD_CPU: expected avx2 or avx512, got 'sse'"):
        mod_mlir.load(library)
    monkeypatch.setenv("MOD_CPU", "avx2")
    with pytest.raises(mod_mlir.Error, match="needs avx512, which this processor lacks"):
        run_own_build(library, "avx512")


def test_just_in_time_is_for_this_processor(library, tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_CACHE_DIR", str(tmp_path))
    source = library.with_name("model.onnx")
    assert compile_to_cache(source) == compile_to_cache(source, cpu="native")
