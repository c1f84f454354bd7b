"""The CUDA runtime: streams, graphs, device tensors and failures."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np
import pytest
from device import MOD_DEVICE, DeviceRun, call, primary_context
from emulated import PTXAS, Library, read_counters

import mod_mlir
from harness import EMULATOR, rewrite
from mod_mlir._tools import find_tool
from transformer import Config, make_inputs, write

MOD_OUT_OF_MEMORY, MOD_UNSUPPORTED_DEVICE = 3, 4
FEED, OTHER_FEED = make_inputs([20, 7]), make_inputs([11, 20], seed=1)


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


def assert_equal(got, expected):
    np.testing.assert_array_equal(got["output"], expected["output"])


def test_a_run_on_device_tensors_never_meets_the_host(model):
    expected = model(**FEED)
    run = DeviceRun(model, FEED, expected)
    assert measure(run.queue) == {}
    assert_equal(run.read(), expected)


def test_a_run_on_host_tensors_waits_once_and_moves_no_weights(model):
    output = model(**FEED)["output"]
    assert measure(lambda: model(**FEED)) == {
        "graph_launches": 1,
        "host_synchronizations": 1,
        "bytes_to_device": sum(array.nbytes for array in FEED.values()),
        "bytes_to_host": output.nbytes + 8,  # With the status word.
    }


def test_a_replayed_graph_follows_new_data(model):
    expected = model(**OTHER_FEED)
    run = DeviceRun(model, FEED, expected)
    run.queue()
    assert measure(run.queue) == {"graph_launches": 1}
    run.write(OTHER_FEED)
    assert measure(run.queue) == {"graph_launches": 1}
    assert_equal(run.read(), expected)


def test_graphs_survive_growth_and_eviction(model):
    expected = model(**FEED)
    for length in [*range(1, 20), 90]:
        feed = make_inputs([length])
        assert_equal(model(**feed), model(**feed))
    assert "graph_launches" not in measure(lambda: assert_equal(model(**FEED), expected))
    assert measure(lambda: assert_equal(model(**FEED), expected))["graph_launches"] == 1


def test_unaligned_device_tensors(model):
    expected = model(**FEED)
    run = DeviceRun(model, FEED, expected, offset=8)
    run.queue()
    assert_equal(run.read(), expected)


def test_runs_go_to_the_callers_stream(model):
    expected = model(**OTHER_FEED)
    run, stream, graph, executable = DeviceRun(model, FEED, expected), c_void_p(), c_void_p(), c_void_p()
    call("cuStreamCreate", byref(stream), 1)
    run.set_stream(stream)
    run.queue()
    # Work that went anywhere else would not be in a graph of that stream.
    call("cuStreamBeginCapture_v2", stream, 0)
    run.queue()
    call("cuStreamEndCapture", stream, byref(graph))
    call("cuGraphInstantiateWithFlags", byref(executable), graph, ctypes.c_uint64(0))
    run.write(OTHER_FEED)
    call("cuGraphLaunch", executable, stream)
    assert_equal(run.read(), expected)


def test_any_thread_may_run_and_keeps_its_context(model):
    def run():
        output, context = model(**FEED), c_void_p()
        call("cuCtxGetCurrent", byref(context))
        return output, context.value

    with ThreadPoolExecutor(1) as pool:
        output, context = pool.submit(run).result()
    assert context is None
    assert_equal(output, model(**FEED))


def test_a_bad_index_is_reported_once(model):
    expected, bad = model(**FEED), FEED | {"input_ids": np.full_like(FEED["input_ids"], 12345)}
    with pytest.raises(mod_mlir.Error, match="index 12345 in input 'input_ids' is out of range"):
        model(**bad)
    run = DeviceRun(model, bad, expected)
    run.queue()
    run.write(FEED)
    run.queue()
    with pytest.raises(mod_mlir.Error, match="index 12345 in input 'input_ids' is out of range"):
        run.synchronize()
    assert_equal(run.read(), expected)


def test_host_memory_marked_as_the_devices_is_refused(model):
    run = DeviceRun(model, FEED, model(**FEED))
    run.inputs[0].data, run.inputs[0].memory = FEED["input_ids"].ctypes.data, MOD_DEVICE
    with pytest.raises(mod_mlir.Error, match="'input_ids' is marked MOD_DEVICE, but is not in the memory of GPU 0"):
        run.queue()


def test_profiling_times_every_launch(model):
    launches = model.profile(**FEED)
    assert len(launches) > 9 and all(launch.seconds > 0 for launch in launches)


def test_a_session_outlives_running_out_of_memory(model, monkeypatch):
    expected, large = model(**FEED), make_inputs([1000] * 8)
    run = DeviceRun(model, large, {"output": np.empty((8, 1000, Config().width), "f4")})
    monkeypatch.setenv("MOD_EMULATOR_MEMORY", str(4 << 20))
    assert model._api.mod_session_run(model._session, run.inputs, run.outputs) == MOD_OUT_OF_MEMORY
    assert b"bytes of workspace on the GPU" in model._api.mod_last_error()
    assert_equal(model(**FEED), expected)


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
