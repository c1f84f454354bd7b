"""mod_mlir without mod_mlir.torch."""

import os
import shutil
import subprocess
import sys
import threading
import time
import tomllib

import ml_dtypes
import numpy as np
import pytest
import torch

import mod_mlir
from harness import EMULATOR, ROOT, assert_close, build, run_onnxruntime, write_text_model
from mod_mlir._tools import run_tool
from transformer import make_inputs

FEED = make_inputs([9, 4])
REAL = FEED["attention_mask"] == 1


def start_python(script, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")} | environment
    return subprocess.Popen([sys.executable, "-c", script, *arguments], env=environment, stdout=subprocess.PIPE)


@pytest.fixture(scope="module")
def model(dense):
    return mod_mlir.compile(dense, threads=2)


def test_compiling_just_in_time(dense, model):
    assert_close(model(**FEED)["output"], run_onnxruntime(dense, FEED)["output"], REAL)


def test_a_rebuilt_library_loads_beside_the_old_one(tmp_path):
    def rebuild(op, factor):
        text = f"g (float[n, 1] x) => (float[n, 2] y) {{ p = MatMul(x, w) y = {op}(p) }}"
        return build(write_text_model(tmp_path / "m.onnx", text, weights={"w": np.array([[factor, 0]], "f4")}))

    models = [rebuild("Abs", 2), rebuild("Neg", 2), rebuild("Neg", 3)]
    assert [each(x=np.ones((1, 1), "f4"))["y"][0, 0] for each in models] == [2, -2, -3]


def test_dlpack_in_and_out(model):
    strided = {name: torch.from_numpy(array.T.copy()).T for name, array in FEED.items()}
    output = model(**strided)["output"]
    np.testing.assert_array_equal(output, model(**FEED)["output"])
    assert torch.from_dlpack(output).data_ptr() == output.ctypes.data


def test_a_contiguous_tensor_is_not_copied(model):
    tensors = {name: torch.from_numpy(np.tile(array, (2, 1)))[2:] for name, array in FEED.items()}
    assert [array.ctypes.data for array in model._read_inputs(tensors)] == [t.data_ptr() for t in tensors.values()]


def test_bfloat16_and_empty_tensors(tmp_path):
    path = write_text_model(tmp_path / "m.onnx", "g (bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }")
    model = mod_mlir.compile(path)
    doubled = model(x=torch.tensor([1.5, -3], dtype=torch.bfloat16))["y"]
    assert doubled.dtype == ml_dtypes.bfloat16 and doubled.tolist() == [3, -6]
    assert model(x=torch.empty(0, dtype=torch.bfloat16))["y"].shape == (0,)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.zeros(2, 9), "input 'input_ids': expected int64, got float32"),
        (torch.zeros(2, 9, requires_grad=True), "input 'input_ids': .*gradient"),
        (torch.zeros(2, 9, device="meta"), "input 'input_ids': .*meta"),
        ([[1, 2], [3]], "input 'input_ids': .*inhomogeneous"),
        (torch.zeros(9, dtype=torch.int64), r"expected shape \[batch, sequence\], got \[9\]"),
        (torch.full((2, 9), 101), "index 101 in input 'input_ids' is out of range"),
    ],
)
def test_bad_inputs(model, ids, message):
    with pytest.raises(mod_mlir.Error, match=message):
        model(**FEED | {"input_ids": ids})


def test_compiler_errors_are_exceptions(dense, tmp_path):
    with pytest.raises(mod_mlir.Error, match=r"missing\.onnx"):
        mod_mlir.compile(tmp_path / "missing.onnx")
    with pytest.raises(mod_mlir.Error, match="option '--target'"):
        mod_mlir.compile(dense, target="tpu")
    path = write_text_model(tmp_path / "m.onnx", "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    with pytest.raises(mod_mlir.Error, match="NonZero"):
        mod_mlir.compile(path)


def test_compiler_warnings_are_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_PTXAS", shutil.which("false"))
    path = write_text_model(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with pytest.warns(mod_mlir.CompilerWarning, match="holds only PTX"):
        run_tool("mod-compile", path, "--target=sm_80", "-o", tmp_path / "m.so")


def test_a_run_releases_the_gil(model):
    """This thread can wake before the run's end only if it gets the GIL."""
    feed, run, times = make_inputs([512] * 32), model._api.mod_session_run, {}
    started = threading.Event()

    def timed_run(*arguments):
        started.set()
        status = run(*arguments)
        times["ended"] = time.perf_counter()
        return status

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Python now takes the GIL from nobody.
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model._api, "mod_session_run", timed_run)
            thread = threading.Thread(target=model, kwargs=feed)
            thread.start()
            started.wait()
            times["woken"] = time.perf_counter()
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert times["woken"] < times["ended"]


def test_processes_share_the_cache(dense, model, tmp_path):
    script = """import sys, numpy, mod_mlir
output = mod_mlir.compile(sys.argv[1])(**numpy.load(sys.argv[2]))["output"]
assert "torch" not in sys.modules
sys.stdout.buffer.write(output.tobytes())"""
    np.savez(tmp_path / "feed.npz", **FEED)

    def run(count):
        cache = str(tmp_path / "cache")
        for each in [start_python(script, dense, tmp_path / "feed.npz", MOD_CACHE_DIR=cache) for _ in range(count)]:
            assert each.communicate()[0] == model(**FEED)["output"].tobytes() and each.returncode == 0
        return [(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in (tmp_path / "cache").glob("*.so")]

    libraries = run(3)
    assert len(libraries) == 1 and run(1) == libraries


def test_the_commands_become_the_tools():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name, target in project["scripts"].items():
        module, function = target.split(":")
        command = start_python(f"from {module} import {function}; {function}()", "--help")
        assert f"usage: {name}" in command.communicate()[0].decode().lower()
    assert f"VERSION {project['version']} " in (ROOT / "CMakeLists.txt").read_text()


def test_a_command_without_its_tool_does_not_become_itself(tmp_path):
    shutil.copytree(ROOT / "python/mod_mlir", tmp_path / "site/mod_mlir")
    (script := tmp_path / "mod-opt").write_text(f"#!{sys.executable}\nimport mod_mlir._commands as c; c.mod_opt()")
    script.chmod(0o755)
    environment = {"PYTHONPATH": str(tmp_path / "site"), "PATH": str(tmp_path)}
    done = subprocess.run([script], env=environment, capture_output=True, text=True, check=False, timeout=20)
    assert done.returncode == 1 and done.stderr.startswith("error: cannot find mod-opt")


def test_tensors_stay_on_the_gpu(tmp_path):
    script = """import sys, types, numpy, pytest, mod_mlir
model, x = mod_mlir.compile(sys.argv[1], target="sm_80"), numpy.arange(37, dtype="f4")
y = model(x=mod_mlir.DeviceArray.from_numpy(x))["y"]
y = model(x=types.SimpleNamespace(__dlpack__=y.__dlpack__, __dlpack_device__=y.__dlpack_device__))["y"]
del model
assert y.__dlpack_device__() == (2, 0)
with pytest.raises(mod_mlir.Error, match="input 'x' is on a GPU, but the library is for avx"):
    mod_mlir.compile(sys.argv[1])(x=y)
sys.stdout.buffer.write(y.numpy().tobytes())"""
    path = write_text_model(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Add(x, x) }")
    python = start_python(script, path, LD_LIBRARY_PATH=str(EMULATOR.parent), MOD_PTXAS="")
    assert python.communicate()[0] == (4 * np.arange(37, dtype="f4")).tobytes() and python.returncode == 0
