"""The bundle's runner: it tells right from wrong, outlives faults and hangs, and reports it all as JSON."""

import json
import math
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from checks import Expected
from emulated import TILINGS, Library
from goals import find_goals
from workers import Workers

from harness import EMULATOR, ROOT, draw, write_text_model

RUNNER = ROOT / "bench/gpu/hardware/run.py"
SETTINGS = {
    "LD_LIBRARY_PATH": str(EMULATOR.parent),
    "MOD_EMULATOR_SM": "90",
    "PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("python", "test/Emulator/calibration")),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, x, w = tmp_path_factory.mktemp("recorded"), draw(5, 8), np.eye(8, dtype="f4")
    source = write_text_model(folder / "m.onnx", "main (float[M, 8] x) => (y) { y = MatMul(x, w) }", weights={"w": w})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOD_PTXAS", "")
        patch.setenv("MOD_GPU_RECORD", str(folder))
        library = Library(source, "bf16")
        library.check({"x": x}, {"y": x}, 2**-8, tilings=TILINGS)
    return library.case


@pytest.fixture
def bundle(recorded, tmp_path):
    shutil.copytree(recorded, tmp_path / "checks/matmul-bf16")
    (tmp_path / "bundle.json").write_text("{}")
    return tmp_path


def run(bundle, *steps):
    """The exit status and the steps' results, with one worker and the tools in `bundle`."""
    command = [sys.executable, RUNNER, f"--bundle={bundle}", f"--results={bundle}/results", "--steps", *steps]
    environment = os.environ | SETTINGS | {"PATH": f"{bundle}:{os.environ['PATH']}"}
    core = {min(os.sched_getaffinity(0))}
    done = subprocess.run(command, env=environment, preexec_fn=lambda: os.sched_setaffinity(0, core), check=False)
    return done.returncode, json.loads((bundle / "results/results.json").read_text())["steps"]


def install(path, script):
    """A stand-in for a tool, which finds the command that it was given in "$@"."""
    path.write_text(f"#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\n{script}\n")
    path.chmod(0o755)


def test_a_fault_or_a_wrong_result_fails_only_its_job(bundle, recorded):
    faulty = shutil.copytree(recorded, bundle / "checks/a-fault") / "sm_90a.so"
    wait = b"wgmma.wait_group.sync.aligned 0;"
    faulty.write_bytes(faulty.read_bytes().replace(wait, b" " * len(wait)))
    expected = shutil.copytree(recorded, bundle / "checks/b-wrong") / "0/2.npy"
    np.save(expected, 2 * np.load(expected))

    status, steps = run(bundle, "sm_90a")
    fault, wrong, right = steps["sm_90a"]["jobs"].values()
    assert (status, steps["sm_90a"]["status"]) == (1, "failed")
    assert fault["status"] == "failed" and "kernel matmul_0_v" in fault["with_blocking_launches"]
    assert wrong["status"] == "failed" and wrong["error"] == pytest.approx(1, abs=0.01)
    assert right["status"] == "passed" and 0 < right["error"] < right["tolerance"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('"$@"', "passed"),
        ('echo "Device not supported"; exit 1', "refused"),
        ('"$@" && [[ ${@: -1} == probe ]]', "failed"),
    ],
)
def test_a_sanitizer_that_refuses_is_no_failure(bundle, script, status):
    (bundle / "checks/matmul-bf16/sm_80.so").unlink()
    install(bundle / "compute-sanitizer", script)
    exit_status, steps = run(bundle, "memcheck")
    assert (exit_status, steps["memcheck"]["status"]) == (status == "failed", status)


def test_the_profilers_table_is_read(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "test/Emulator/calibration")
    from steps import read_metrics

    output = ["==PROF== Connected", '"Kernel Name","gpu__time_duration.sum"', '"","us"', '"matmul_0_v0","1,024.5"']
    assert read_metrics(output) == [{"Kernel Name": "matmul_0_v0", "gpu__time_duration.sum": "1,024.5 us"}]
    assert read_metrics(output[:1]) == []


def test_goals_are_ratios_of_jobs_that_passed():
    times = {"matmul-8x8:9:sm_90a": 10, "matmul-8x8:9:torch": 6, "attention-causal-1x8:9:sm_90a": 1}
    times |= {"attention-causal-1x8:9:torch": 1, "step:512:sm_90a": 1, "llama:dense:8x2048:sm_90a": 7}
    times |= {"llama:routed:8x2048:sm_90a": 4, "llama:routed:8x2048:torch.compile": 5}
    jobs = {job: {"status": "passed", "microseconds": each} for job, each in times.items()}
    jobs["matmul-8x8:9:sm_90a"]["microseconds_by_tiling"] = {"0": 8, "1": 10}
    jobs["attention-causal-1x8:9:sm_90a"]["status"] = "failed"
    jobs["step:512:sm_90a"]["share_of_bandwidth"] = 0.5
    goals = find_goals(jobs, "sm_90a", "8x2048")
    assert [goal[1:] for goal in goals] == [(0.75, 0.9), (0.5, 0.8), (1.25, 1.2), (1.75, 1.65)]


def test_a_hang_or_a_crash_fails_only_its_job():
    script = """import os, sys, time
for job in sys.argv[1:]:
    time.sleep(60 * (job == "hang"))
    print('result: {"status": "passed"}', flush=True) if job != "crash" else os._exit(3)"""
    results = {}
    workers = Workers([sys.executable, "-c", script], results.__setitem__, 1, math.inf, job_seconds=2)
    workers.run(["first", "hang", "crash", "last"])
    workers.deadline = time.monotonic()
    workers.run(["late"])
    assert {job: result.get("message", result["status"]) for job, result in results.items()} == {
        "first": "passed",
        "hang": "no result after 2 seconds",
        "crash": "exit status 3",
        "last": "passed",
        "late": "not reached",
    }


def test_errors_are_finite_only_where_the_rest_is_equal():
    expected = Expected.of(np.array([2, np.nan, -np.inf], "f4"))
    assert expected.find_error(np.array([2.5, np.nan, -np.inf], "f4")) == 0.25
    for got in ([np.nan, np.nan, -np.inf], [2, 0, -np.inf], [2, np.nan, np.inf]):
        assert expected.find_error(np.array(got, "f4")) == math.inf
    assert [Expected.of(np.array([1000])).find_error(np.array([n])) for n in (1000, 1001)] == [0, math.inf]
    assert Expected.of(np.zeros((0, 3), "f4")).find_error(np.zeros((0, 3), "f4")) == 0


def test_a_sample_shows_a_wrong_row_or_column_and_any_unwritten_value():
    array = draw(300, 256)
    expected = Expected.of(array)
    assert expected.stride > 1 and expected.find_error(array) == 0
    for place, value in [(np.s_[299], 9), (np.s_[:, 255], 9), (np.s_[0, 1], np.nan)]:
        wrong = array.copy()
        wrong[place] = value
        assert expected.find_error(wrong) > 1
