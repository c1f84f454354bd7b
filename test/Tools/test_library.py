"""A compiled library, from C and from Python."""

import os
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mod_mlir
from decoders import write_decoder
from harness import ROOT, assert_close, assert_refused, build, rewrite, run_onnxruntime
from mod_mlir._tools import find_tool
from transformer import Config, make_inputs, write

IS_SANITIZED = "MOD_SANITIZE" in os.environ


def build_program(source, *more):
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-I.", "-Wl,-rpath,$ORIGIN", *more]
    subprocess.run(["clang-22", *flags, source, "./model.so", "-o", "program"], check=True)
    return "./program"


def test_the_c_example(folder):
    program, feed = build_program(ROOT / "examples/run_model.c"), make_inputs([5])
    printed = subprocess.check_output([program, *map(str, feed["input_ids"][0])], text=True)
    assert_close(np.array(printed.split(), "f4"), run_onnxruntime("model.onnx", feed)["output"][0, -1])
    refusal = subprocess.run([program, "5000"], capture_output=True, text=True, check=False)
    assert refusal.returncode == 1 and "index 5000" in refusal.stderr


def test_statuses_and_allocations(folder):
    assert subprocess.check_output([build_program(ROOT / "test/Tools/Inputs/api.c")], text=True) == "passed\n"


def test_decoding(folder):
    assert_refused("mod-run model.so --inputs=inputs --step=1", "compiled without --decode")
    assert_refused("mod-run model.so --inputs=inputs --step=0", "option '--step'")
    build(rewrite(folder / "dense.onnx", "model.onnx", "--mod-convert=keys=routed select=threshold"), "--decode")
    assert subprocess.check_output([build_program(ROOT / "test/Tools/Inputs/decode.c")], text=True) == "passed\n"


def test_sources_and_a_steps_allocations(folder):
    build(write_decoder(folder / "model.onnx", "plain", cross="masked"), "--decode")
    assert subprocess.check_output([build_program(ROOT / "test/Tools/Inputs/source.c")], text=True) == "passed\n"


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"] if IS_SANITIZED else [None])
def test_sessions_on_several_threads(folder, sanitizer):
    """Under a sanitizer the program has a runtime of its own, which takes the place of the library's."""
    dense = write(Config(layers=2, positions=256), folder / "dense.onnx")
    build(rewrite(dense, "model.onnx", "--mod-convert=keys=routed select=threshold"), "--decode")
    flags = []
    if sanitizer:
        flags = [f"-fsanitize={sanitizer}", "-fno-sanitize=function", "-fno-sanitize-recover=all", "-g", "-O1"]
        sources = sorted(ROOT.glob("lib/Runtime/*.cpp"))
        subprocess.run(["clang++-22", "-std=c++20", f"-I{ROOT}/include", *flags, "-c", *sources], check=True)
        flags += [*(f"{source.stem}.o" for source in sources), "-lstdc++", "-lm", "-fsanitize-link-c++-runtime"]
    program = build_program(ROOT / "test/Tools/Inputs/threads.c", *flags)
    assert subprocess.check_output([program], text=True) == "passed\n"


@pytest.mark.parametrize("name", ["model.so", *([] if IS_SANITIZED else ["mod-opt", "mod-compile", "mod-run"])])
def test_glibc_is_all_that_is_needed(name, folder):
    path = name if name.endswith(".so") else find_tool(name)
    headers = subprocess.check_output(["objdump", "--private-headers", path], text=True)
    assert {"libc"} <= set(re.findall(r"NEEDED +(\S+)\.so", headers)) <= {"libc", "libm", "ld-linux-x86-64"}
    if platform.libc_ver()[1] <= "2.36":  # A newer one has newer versions of common functions.
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 35


def test_a_library_exports_only_its_api(folder):
    names = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--just-symbols", "model.so"], text=True)
    assert {name for name in names.split() if not name.startswith("mod_")} == {"model_program"}


def test_python(folder):
    mod_mlir.convert("dense.onnx", "routed.onnx", blocks=[1], capacity=0.5, keep_first=1)
    assert Path("routed.onnx").read_bytes() == Path("model.onnx").read_bytes()
    with pytest.raises(mod_mlir.Error, match="option 'capacity'"):
        mod_mlir.convert("dense.onnx", "routed.onnx", capacity=2)

    model, feeds = mod_mlir.load("model.so"), [make_inputs([length, 3]) for length in range(3, 30)]
    with ThreadPoolExecutor(3) as pool:
        for feed, got in zip(feeds, pool.map(lambda feed: model(**feed), feeds), strict=True):
            np.testing.assert_array_equal(got["output"], model(**feed)["output"])
    with pytest.raises(mod_mlir.Error, match="expected the inputs"):
        model(ids=[[1]])
    with pytest.raises(mod_mlir.Error, match="expected int64, got float64"):
        model(input_ids=[[1.0]], attention_mask=[[1]])
    with pytest.raises(mod_mlir.Error, match="cannot load"):
        mod_mlir.load("dense.onnx")
