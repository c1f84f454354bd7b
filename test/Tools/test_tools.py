"""The command lines, their files, and their errors."""

import resource
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from harness import (
    assert_close,
    assert_refused,
    build,
    read_weights,
    rewrite,
    run_onnxruntime,
    save_inputs,
    write_text_model,
)
from mod_mlir._tools import find_tool, run_tool
from transformer import Config, make_inputs, write

FEED = make_inputs([9, 4])


def assert_runs(model):
    run_tool("mod-run", model, "--inputs=inputs", "--outputs=out/new")
    expected = run_onnxruntime("model.onnx", FEED)["output"]
    assert_close(np.load("out/new/output.npy"), expected, FEED["attention_mask"] == 1)


def test_run_takes_libraries_onnx_and_mlir(folder):
    for model in ("model.so", "model.onnx", rewrite(folder / "model.onnx", "model.mlir")):
        assert_runs(model)


def test_the_cache_follows_the_weights(folder):
    def list_cache():
        return {path: path.stat().st_mtime_ns for path in folder.glob("cache/*.so")}

    assert_runs("model.onnx")
    first = list_cache()
    assert_runs("model.onnx")
    assert list_cache() == first and len(first) == 1
    rewrite(folder / "dense.onnx", "model.onnx", "--mod-convert=seed=5")
    assert_runs("model.onnx")
    assert len(list_cache()) == 2


def test_inputs_in_other_encodings(folder):
    np.save("inputs/input_ids.npy", np.asfortranarray(FEED["input_ids"]).astype(">i8"))
    Path("inputs/attention_mask.npy").unlink()
    onnx.save_tensor(onnx.numpy_helper.from_array(FEED["attention_mask"]), "inputs/input_1.pb")
    assert_runs("model.so")


def test_bench_and_profile(folder):
    text = run_tool("mod-run", "model.so", "--inputs=inputs", "--bench=3", "--profile", "--threads=1")
    assert "3 runs: median" in text and "select_" in text and "mod.router.1" in text


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        (np.zeros((2, 9), "i4"), "input 'input_ids': expected i64, got i32"),
        (np.zeros(9, "i8"), "input 'input_ids': expected shape [batch, sequence], got [9]"),
        (np.zeros((2, 8), "i8"), "input 'attention_mask': expected shape [batch = 2, sequence = 8], got [2, 9]"),
        (np.full((2, 9), 101), "index 101 in input 'input_ids' is out of range"),
        (np.full((2, 9), -102), "index -102 in input 'input_ids' is out of range"),
        (np.zeros((2, 9), "c8"), "input_ids.npy: element type <c8 is not supported"),
    ],
)
def test_bad_inputs(folder, ids, text):
    np.save("inputs/input_ids.npy", ids)
    assert_refused("mod-run model.so --inputs=inputs --outputs=out", text)
    assert not Path("out").exists()


def test_too_long_an_input(folder):
    save_inputs("inputs", make_inputs([33]))
    assert_refused("mod-run model.so --inputs=inputs", "the model needs sequence <= 32, but got 'input_ids' [1, 33]")


@pytest.mark.parametrize(
    ("name", "missing", "truncated"),
    [
        ("inputs/input_ids.npy", "no data for input 'input_ids'", "input_ids.npy: expected 144 bytes"),
        ("model.so.weights", "cannot read ./model.so.weights", "model.so.weights is damaged"),
        ("model.so", "cannot read model.so", "model.so is truncated"),
    ],
)
def test_damaged_files(folder, name, missing, truncated):
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    assert_refused("mod-run model.so --inputs=inputs", truncated)
    Path(name).unlink()
    assert_refused("mod-run model.so --inputs=inputs", missing)


@pytest.mark.parametrize("place", [4096, 100_001, -1])
def test_one_flipped_bit_in_the_weights(folder, place):
    weights = bytearray(Path("model.so.weights").read_bytes())
    weights[place] ^= 0x80
    Path("model.so.weights").write_bytes(weights)
    assert_refused("mod-run model.so --inputs=inputs", "model.so.weights is damaged: its checksum")


def test_weights_that_do_not_belong(folder):
    run_tool("mod-compile", "dense.onnx", "-o", "dense.so")
    Path("dense.so.weights").rename("model.so.weights")
    assert_refused("mod-run model.so --inputs=inputs", "belongs to another library")

    weights = Path(f"{rewrite(folder / 'model.onnx', 'model.mlir')}.weights")
    weights.write_bytes(weights.read_bytes().replace(b'"mod.version":"1"', b'"mod.version":"2"'))
    assert_refused("mod-opt model.mlir", "has format version 2")
    weights.unlink()
    assert_refused("mod-compile model.mlir -o m.so", "no data for weight")
    assert_refused("mod-opt model.mlir -o m.onnx", "no data for weight")


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("mod-opt dense.onnx --fast", "--fast"),
        ("mod-opt dense.onnx -o absent/m.onnx", "cannot write absent/m.onnx"),
        ("mod-compile dense.onnx", "expected -o"),
        ("mod-compile dense.onnx -o dense.onnx", "would replace the input"),
        ("mod-compile dense.onnx -o m.h", "its header's name"),
        ("mod-compile dense.onnx -o m.so --target=tpu", "option '--target'"),
        ("mod-compile dense.onnx -o m.so --cpu=z80", "option '--cpu'"),
        ("mod-compile dense.onnx -o m.so --cpu=nehalem", "nehalem lacks AVX2"),
        ("mod-compile dense.onnx -o m.so --precision=tf32", "option '--precision'"),
        ("mod-compile dense.onnx -o m.so --precision=f8", "--precision"),
        ("mod-compile dense.onnx --emit=ptx", "ptx needs --target=sm_80"),
        ("mod-run model.so", "option '--inputs'"),
        ("mod-run model.so --inputs=inputs --threads=-1", "threads"),
        ("mod-run model.so --inputs=inputs --cpu=avx2", "do not apply to a library"),
    ],
)
def test_bad_command_lines(folder, command, text):
    assert_refused(command, text)


@pytest.mark.parametrize("command", ["mod-opt dense.onnx -o model.onnx", "mod-compile dense.onnx -o model.so"])
def test_a_failed_write_changes_nothing(folder, command):
    def snapshot():
        return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    before = snapshot()
    assert_refused(command, "cannot write", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)))
    assert snapshot() == before


def test_a_kill_while_writing_changes_nothing(folder):
    write(Config(layers=1, vocabulary=200_000), folder / "large.onnx")
    before = {path: path.read_bytes() for path in folder.glob("model.*")}
    with subprocess.Popen([find_tool("mod-compile"), "large.onnx", "-o", "model.so"]) as process:
        while not any(folder.glob("*.tmp")):
            assert process.poll() is None
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {path: path.read_bytes() for path in before} == before


def test_names_stay_text(folder):
    names = ["../x */ #error\n??/", "../y\\"]
    model = onnx.load(write_text_model(folder / "m.onnx", "main (float[N] x) => (float[N] y) { y = Neg(x) }"))
    (node,), (source,), (result,) = model.graph.node, model.graph.input, model.graph.output
    node.input[0], node.output[0] = source.name, result.name = names
    source.type.tensor_type.shape.dim[0].dim_param = "*/ #error"
    onnx.save(model, "m.onnx")
    run_tool("mod-compile", "m.onnx", "-o", "m.so")
    subprocess.run(["clang-22", "-std=c11", "-Werror", "-fsyntax-only", "m.h"], check=True)
    np.save(f"inputs/{names[0].replace('/', '_')}.npy", np.ones(3, "f4"))
    run_tool("mod-run", "m.so", "--inputs=inputs", "--outputs=outputs")
    assert np.load("outputs/.._y\\.npy").tolist() == [-1] * 3


def test_names_that_would_share_a_file(folder):
    text = 'main (float[N] "x/1", float[N] x_1) => (float[N] "y/1", float[N] y_1) { "y/1" = Neg("x/1") y_1 = Abs(x_1) }'
    build(write_text_model(folder / "m.onnx", text))
    for i in range(2):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.ones(3, "f4")), f"inputs/input_{i}.pb")
    assert_refused("mod-run m.so --inputs=inputs --outputs=outputs", "'y/1' and 'y_1' would share outputs/y_1.npy")
    np.save("inputs/x_1.npy", np.ones(3, "f4"))
    assert_refused("mod-run m.so --inputs=inputs", "'x/1' and 'x_1' would share inputs/x_1.npy")


def test_files_in_shared_memory_are_no_devices(folder):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        run_tool("mod-opt", "model.onnx", "-o", f"{memory}/m.mlir")
        run_tool("mod-compile", f"{memory}/m.mlir", "-o", f"{memory}/m.so")
        assert run_tool("mod-run", f"{memory}/m.so", "--inputs=inputs").startswith("output: f32 [2, 9,")


def test_routers_from_a_safetensors_file(folder):
    weight = np.linspace(-1, 1, 64).astype("f2")
    safetensors.numpy.save_file({"mod.router.1.weight": weight}, "routers.safetensors")
    loaded = rewrite(folder / "model.onnx", "loaded.onnx", "--mod-load-weights=file=routers.safetensors")
    np.testing.assert_array_equal(read_weights(loaded)["mod.router.1.weight"], weight.astype("f4"), strict=True)

    whole = Path("routers.safetensors").read_bytes()
    for contents, text in [
        (whole[:-2], "its data lies past the end of the file"),
        (whole.replace(b"F16", b"U16"), "element type U16 is not supported"),
        (whole.replace(b"shape", b"sizes"), "its entry is malformed"),
        (safetensors.numpy.save({}), "holds no tensors"),
    ]:
        Path("routers.safetensors").write_bytes(contents)
        assert_refused("mod-opt model.onnx --mod-load-weights=file=routers.safetensors", "routers.safetensors", text)


def test_a_dimension_that_no_input_has(folder):
    iota = "tensor<?xi64, #nn.dims<n>>"
    Path("m.mlir").write_text(f"func.func @main() -> {iota} {{ %0 = nn.iota : {iota} return %0 : {iota} }}")
    for command in ("mod-compile m.mlir -o m.so", "mod-opt m.mlir -o m.onnx"):
        assert_refused(command, "no input has the dimension n")


def test_a_report_that_cannot_be_written(folder):
    with open("/dev/full", "w") as full:
        command = [find_tool("mod-opt"), "dense.onnx", "--mod-report"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "error: cannot write to standard output: No space left on device\n")
