"""Lowering can stop anywhere, and go on from what it printed."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import assert_refused, rewrite
from mod_mlir._tools import find_tool, run_tool
from transformer import Config, write

TARGETS = {"cpu": [], "sm_80": ["precision=f16"], "sm_90a": ["precision=bf16"]}
MODES = {"inference": [], "decode": ["decode"], "train": ["train=*"]}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_PTXAS", "")
    dense = write(Config(layers=1, heads=1, positions=32), tmp_path / "dense.onnx")
    return rewrite(dense, "routed.onnx", "--mod-convert=blocks=0 select=threshold keys=routed gate=sigmoid")


def compile_library(source, *options):
    """The bytes of the library and of its weights."""
    library = source.with_name("model.so")
    run_tool("mod-compile", source, *(f"--{option}" for option in options), "-o", library)
    return library.read_bytes(), Path(f"{library}.weights").read_bytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("target", TARGETS)
def test_each_stage_goes_on_to_the_same_library(model, target, mode):
    """Each stage reads the text of the one before, and only the first is given options."""
    options = [f"target={target}", *TARGETS[target], *MODES[mode]]
    text = rewrite(model, "nn.mlir", f"--mod-lower=emit=nn {' '.join(options)}", "--mlir-print-debuginfo")
    text = rewrite(text, "kernel.mlir", f"--mod-lower=emit=kernel {' '.join(MODES[mode])}")
    for stage in ("vector", "lowered"):
        source, text = text, text.with_name(f"{stage}.mlir")
        run_tool("mod-compile", source, f"--emit={stage}", "-o", text)
    assert compile_library(text) == compile_library(model, *options)


@pytest.mark.parametrize(("target", "mode"), [("cpu", "decode"), ("sm_90a", "train")])
def test_each_pass_goes_on_to_the_same_kernels(model, target, mode):
    """Up to the stage `kernel`. Types, formats and the order of launches say what the kernels compute."""

    def lower(path):
        text = run_tool("mod-opt", path, pipeline)
        return re.findall(r"call @\w+|kernel\.pack .*|kernel\.alloc .*", text)

    pipeline = "--mod-lower=" + " ".join(["emit=kernel", f"target={target}", *TARGETS[target], *MODES[mode]])
    command = [find_tool("mod-opt"), model, pipeline, "--dump-pass-pipeline", "-o", "/dev/null"]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    passes = re.findall(r"^  ((?:func\.func\(\s*[\w-]+\s*\))|[\w-]+(?:\{.*\})?),?$", dump, re.MULTILINE)
    assert len(passes) == 17
    text, expected = model, lower(model)
    for number, each in enumerate(passes):
        step = " ".join(each.split())
        text = rewrite(text, f"{number}.mlir", f"--pass-pipeline=builtin.module({step})")
        assert lower(text) == expected, each


def test_mod_run_takes_any_stage(folder):
    run_tool("mod-run", "model.so", "--inputs=inputs", "--outputs=direct")
    for stage in ("nn", "kernel", "lowered"):
        run_tool("mod-compile", "model.onnx", f"--emit={stage}", "-o", f"{stage}.mlir")
        run_tool("mod-run", f"{stage}.mlir", "--inputs=inputs", f"--outputs={stage}")
        np.testing.assert_array_equal(np.load(f"{stage}/output.npy"), np.load("direct/output.npy"))


def test_the_stage_nn_suits_every_target(folder):
    run_tool("mod-compile", "model.onnx", "--train=*", "--emit=nn", "-o", "nn.mlir")
    assert "gpu.module" in run_tool("mod-compile", "nn.mlir", "--train=*", "--target=sm_80", "--emit=vector")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"#nn.entry<run>", "#nn.entry<step>", "expected the entry run, and then"),
        (r"#nn.entry<run>", '#nn.entry<run if "input_ids">', "expected just a cached entry"),
        (r"kernel.tensor = [^}]+?>>, ", "", "expected argument 0 of @run to have a 'kernel.tensor'"),
        (r"\{kernel.tensor", "{kernel.output, kernel.tensor", "expected the inputs of @run ahead of its outputs"),
        (r" attributes \{kernel.variants.*", "", "expected @rows_0 to have 'kernel.variants'"),
        (r"#kernel.cpu<.*>\]", "#kernel.gpu<blocks = <1>, threads = 1, shared_bytes = 0>]", "variants of @rows_0 for"),
        (r"grain = <\d+>", "grain = <arg99>", "use arg99, which is not a size argument"),
        (r"@rows_0_count", "@other", "expected the function @rows_0_count in @kernels"),
        (r"kernel.size <batch>", "arith.constant 2 : i64", "only launches and their arguments, got 'arith.constant'"),
        (r'(kernel.weight <"\S+ : tensor<)', r"\g<1>2x", "but its data is"),
        (r'kernel.pack <"', 'kernel.pack <"other', "no data for weight 'other"),
    ],
)
def test_edited_ir_is_checked(folder, old, new, message):
    lowered = rewrite(folder / "model.onnx", "lowered.mlir", "--mod-lower")
    text, count = re.subn(old, new, lowered.read_text(), count=1)
    assert count == 1
    lowered.write_text(text)
    assert_refused("mod-compile lowered.mlir -o edited.so", "lowered.mlir", message)
    assert not list(folder.glob("edited*"))


def test_a_stage_cannot_be_undone(folder):
    rewrite(folder / "model.onnx", "kernel.mlir", "--mod-lower=emit=kernel")
    assert_refused("mod-compile kernel.mlir --emit=nn", "option '--emit': kernel.mlir is past that stage")
    assert_refused("mod-run kernel.mlir --inputs=inputs --step=1", "the IR has been lowered without it")
    assert_refused("mod-opt kernel.mlir -o kernel.onnx", "expected inputs and outputs to be tensors")
    assert_refused("mod-compile model.onnx --target= -o other.so", "option '--target': expected a value")
