"""The CUDA runtime: streams, graphs, device tensors and failures."""

import ctypes.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from device import DeviceRun
from emulated import PTXAS, Library, read_counters
from scenarios import FEED, SCENARIOS, assert_equal

import mod_mlir
from harness import EMULATOR, rewrite
from mod_mlir._cuda import call, primary_context
from mod_mlir._tools import find_tool, run_tool
from transformer import Config, make_inputs, write

MOD_OUT_OF_MEMORY, MOD_UNSUPPORTED_DEVICE = 3, 4


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = write(Config(layers=1), tmp_path_factory.mktemp("runtime") / "dense.onnx")
    return rewrite(path, "routed.onnx", "--mod-convert=blocks=0 select=threshold")


@pytest.fixture(scope="module")
def path(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOD_PTXAS", "")
        return Library(source, "bf16").path


@pytest.fixture
def model(path):
    with primary_context():
        yield mod_mlir.load(path)


def measure(action):
    """What `action` adds to the driver's counters."""
    call("cuCtxSynchronize")
    before = read_counters()["driver"]
    action()
    call("cuCtxSynchronize")
    added = {name: total - before[name] for name, total in read_counters()["driver"].items()}
    added["host_synchronizations"] -= 1
    return {name: number for name, number in added.items() if number}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, model):
    SCENARIOS[name](model)


def test_a_run_on_device_tensors_never_meets_the_host(model):
    expected = model(**FEED)
    run = DeviceRun(model, FEED)
    assert measure(run.queue) == {}
    assert measure(run.queue) == measure(run.queue) == {"graph_launches": 1}
    assert_equal(run.read(), expected)


def test_a_run_on_host_tensors_waits_once_and_moves_no_weights(model):
    output, (ids, mask) = model(**FEED)["output"], FEED.values()
    assert measure(lambda: model(**FEED)) == {
        "graph_launches": 1,
        "host_synchronizations": 1,
        "uploads": 1,
        "bytes_to_device": -(-ids.nbytes // 256) * 256 + mask.nbytes,
        "bytes_to_host": output.nbytes + 8,  # With the status word.
    }


def test_outputs_take_the_memory_of_those_that_are_gone(model):
    expected, feed = model(**FEED), {name: mod_mlir.DeviceArray.from_numpy(array) for name, array in FEED.items()}
    kept = model(**feed)["output"]
    assert model(**feed)["output"].address != kept.address
    assert "allocations" not in measure(lambda: assert_equal({"output": model(**feed)["output"].numpy()}, expected))
    assert_equal({"output": kept.numpy()}, expected)


def test_graphs_survive_growth_and_eviction(model):
    expected = model(**FEED)
    for length in [*range(1, 20), 90]:
        feed = make_inputs([length])
        assert_equal(model(**feed), model(**feed))
    assert "graph_launches" not in measure(lambda: assert_equal(model(**FEED), expected))
    assert measure(lambda: assert_equal(model(**FEED), expected))["graph_launches"] == 1


def test_profiling_times_every_launch(model):
    launches = model.profile(**FEED)
    assert len(launches) > 8 and all(launch.seconds > 0 for launch in launches)


def test_a_session_outlives_running_out_of_memory(model, monkeypatch):
    expected, large = model(**FEED), make_inputs([1000] * 8)
    run = DeviceRun(model, large)
    monkeypatch.setenv("MOD_EMULATOR_MEMORY", str(4 << 20))
    assert model._api.mod_session_run(model._session, run.inputs, run.outputs) == MOD_OUT_OF_MEMORY
    assert b"bytes of workspace on the GPU" in model._api.mod_last_error()
    assert_equal(model(**FEED), expected)


@pytest.fixture
def edit(source, tmp_path, monkeypatch):
    """Has later loads take PTX in which a string is replaced, and returns the first such line's number."""

    def replace(old, new):
        file = tmp_path / "edited.ptx"
        run_tool("mod-compile", source, "--target=sm_80", "--precision=bf16", "--emit=ptx", "-o", file)
        ptx = file.read_text()
        file.write_text(ptx.replace(old, new))
        monkeypatch.setenv("MOD_GPU_CODE", str(file))
        return ptx.count("\n", 0, ptx.index(old)) + 1

    return replace


def test_edited_ptx_replaces_the_librarys(path, edit):
    edit("ex2.approx", "lg2.approx")
    assert np.isnan(mod_mlir.load(path)(**FEED)["output"]).any()


def test_code_that_does_not_load_is_explained(path, edit, monkeypatch):
    line = edit("ex2.approx", "ex3.approx")
    with pytest.raises(mod_mlir.Error, match=f"edited.ptx failed with CUDA_ERROR_INVALID_PTX: .*PTX line {line}:"):
        mod_mlir.load(path)
    edit(".version 8.0", ".version 99.0")
    with pytest.raises(mod_mlir.Error, match=r"driver is too old: the library needs one for CUDA 12\.0"):
        mod_mlir.load(path)
    edit("join_", "other_")
    with pytest.raises(mod_mlir.Error, match=r"finding kernel join_\d+_v0 failed with CUDA_ERROR_NOT_FOUND"):
        mod_mlir.load(path)
    monkeypatch.setenv("MOD_GPU_CODE", "absent.ptx")
    with pytest.raises(mod_mlir.Error, match=r"MOD_GPU_CODE: cannot read absent\.ptx: No such file"):
        mod_mlir.load(path)


@pytest.mark.parametrize(
    ("blocking", "message"),
    [
        ("0", "^cuLaunchKernelEx failed with CUDA_ERROR_LAUNCH_FAILED: set CUDA_LAUNCH_BLOCKING=1"),
        ("1", r"^kernel matmul_\d+_v\d of node '.*' failed with CUDA_ERROR_LAUNCH_FAILED$"),
    ],
)
def test_a_fault_is_traced_to_its_kernel(path, edit, blocking, message, monkeypatch):
    edit("cp.async.commit_group", "trap")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", blocking)
    with pytest.raises(mod_mlir.Error, match=message):
        mod_mlir.load(path)(**FEED)


def test_blocking_launches_are_each_waited_for(path, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with primary_context():
        model = mod_mlir.load(path)
        launches, run = model.profile(**FEED), DeviceRun(model, FEED)
        assert measure(run.queue) == measure(run.queue) == {"host_synchronizations": len(launches)}


def load_in_new_process(path, **environment):
    """The status of mod_model_load, and its message."""
    script = """import ctypes, sys
api = ctypes.CDLL(sys.argv[1])
api.mod_get_program.restype, api.mod_last_error.restype = ctypes.c_void_p, ctypes.c_char_p
status = api.mod_model_load(ctypes.c_void_p(api.mod_get_program()), None, ctypes.byref(ctypes.c_void_p()))
print(status, api.mod_last_error().decode())"""
    printed = subprocess.check_output([sys.executable, "-c", script, path], env=os.environ | environment, text=True)
    return int(printed[0]), printed[2:]


@pytest.mark.parametrize(
    ("environment", "status", "message"),
    [
        ({"MOD_EMULATOR_SM": "75"}, MOD_UNSUPPORTED_DEVICE, "needs sm_80 or later, but the GPU is sm_75"),
        ({"CUDA_VISIBLE_DEVICES": ""}, MOD_UNSUPPORTED_DEVICE, "finds no usable GPU: CUDA_ERROR_NO_DEVICE"),
        ({"MOD_EMULATOR_MEMORY": "4096"}, MOD_OUT_OF_MEMORY, "bytes of weights on the GPU"),
    ],
)
def test_an_unsuitable_gpu(path, environment, status, message):
    got = load_in_new_process(path, LD_LIBRARY_PATH=str(EMULATOR.parent), **environment)
    assert got[0] == status and message in got[1]


def test_no_driver(path):
    status, message = load_in_new_process(path, LD_LIBRARY_PATH="")
    if "needs NVIDIA's driver" not in message and ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    assert status == MOD_UNSUPPORTED_DEVICE and "needs NVIDIA's driver" in message


def test_a_driver_that_lacks_a_call(path, tmp_path):
    shutil.copy(path, tmp_path / "libcuda.so.1")  # Any library will do.
    status, message = load_in_new_process(path, LD_LIBRARY_PATH=str(tmp_path))
    assert status == MOD_UNSUPPORTED_DEVICE and "driver is too old: it lacks cuInit" in message


def test_a_bad_tiling_is_refused(path, monkeypatch):
    monkeypatch.setenv("MOD_GPU_TILES", "large")
    with pytest.raises(mod_mlir.Error, match="MOD_GPU_TILES: expected a digit, got 'large'"):
        mod_mlir.load(path)


@pytest.mark.skipif(not PTXAS, reason="needs ptxas")
@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_refused_cubin_falls_back_on_ptx(source, precision, monkeypatch):
    monkeypatch.setenv("MOD_PTXAS", PTXAS)
    library = Library(source, precision)
    assert b".nv.info.matmul" in library.path.read_bytes()
    assert np.isfinite(library.load()(**FEED)["output"]).all()


def test_a_failing_ptxas_is_only_a_warning(source, tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_PTXAS", shutil.which("false"))
    command = [find_tool("mod-compile"), source, "--target=sm_80", "--precision=bf16", "-o", tmp_path / "model.so"]
    assert "holds only PTX" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert np.isfinite(mod_mlir.load(tmp_path / "model.so")(**FEED)["output"]).all()
