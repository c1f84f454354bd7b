"""The calibration runner tells right from wrong, and the emulator passes its cases."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
LIBRARY = os.environ.get("MOD_EMULATOR_LIBRARY", HERE.parents[2] / "build/emulator/libcuda.so.1")

ADD = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry add(.param .u64 x, .param .f32 addend) {
  .reg .b32 %r<3>;
  .reg .b64 %rd;
  ld.param.u64 %rd, [x];
  ld.param.f32 %r0, [addend];
  mov.u32 %r1, %tid.x;
  mad.wide.u32 %rd, %r1, 4, %rd;
  ld.global.f32 %r2, [%rd];
  add.f32 %r2, %r2, %r0;
  st.global.f32 [%rd], %r2;
  ret;
}
"""

ADD_THROUGH_MAP = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry add(.param .align 64 .b8 map[128], .param .f32 addend) {
  .reg .b32 %r<3>;
  .reg .b64 %rd;
  .reg .pred %p;
  .shared .align 128 .f32 values[8];
  ld.param.f32 %r0, [addend];
  mov.u32 %r1, %tid.x;
  setp.eq.u32 %p, %r1, 0;
  cvt.rn.f32.u32 %r2, %r1;
  add.f32 %r2, %r2, %r0;
  mov.u32 %r0, values;
  mad.lo.u32 %r1, %r1, 4, %r0;
  st.shared.f32 [%r1], %r2;
  fence.proxy.async;
  bar.sync 0;
  cvta.param.u64 %rd, map;
  @%p cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd, {0}], [values];
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group 0;
  bar.sync 0;
  ret;
}
"""


def write_case(folder: Path, addend: float = 0.5, threads: int = 8, target: str = "sm_80") -> None:
    folder.mkdir()
    x = np.arange(8, dtype=np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", x + 0.5)
    buffer = {"dtype": "f32", "shape": [8], "input": "x.npy", "expected": "y.npy"}
    launch = {
        "entry": "add",
        "target": target,
        "grid": [1, 1, 1],
        "block": [threads, 1, 1],
        "dynamic_shared_bytes": 0,
        "args": [{"kind": "buffer", "buffer": "x"}, {"kind": "f32", "value": addend}],
        "buffers": {"x": buffer | {"atol": 0.01, "rtol": 0}},
    }
    (folder / "kernel.ptx").write_text(ADD)
    (folder / "launch.json").write_text(json.dumps(launch))


def replay(cases: Path, *options: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(HERE / "replay.py"), str(cases), f"--libcuda={LIBRARY}", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)


def test_reports_each_case(tmp_path: Path) -> None:
    write_case(tmp_path / "faulty", threads=9)
    write_case(tmp_path / "hopper", target="sm_90a")
    write_case(tmp_path / "nan", addend=float("nan"))
    write_case(tmp_path / "right", addend=0.505)
    write_case(tmp_path / "wrong", addend=0.52)
    result = replay(tmp_path)
    assert result.returncode == 1
    assert "FAIL faulty: cuLaunchKernel failed with CUDA_ERROR_ILLEGAL_ADDRESS" in result.stdout
    assert "FAIL wrong: 8 of 8 values" in result.stdout
    assert "1 passed, 3 failed, 1 skipped" in result.stdout


def test_tensor_maps_and_deletions(tmp_path: Path) -> None:
    case = tmp_path / "map"
    write_case(case, target="sm_90a")
    launch = json.loads((case / "launch.json").read_text())
    launch["args"][0] |= {"kind": "tensor_map", "dtype": "f32", "swizzle_bytes": 0}
    launch["args"][0] |= {"global_dims": [8], "global_strides_bytes": [], "box_dims": [8], "element_strides": [1]}
    (case / "launch.json").write_text(json.dumps(launch))
    (case / "kernel.ptx").write_text(ADD_THROUGH_MAP)
    result = replay(tmp_path, "--delete=bar.sync", "--delete=fence", MOD_EMULATOR_SM="90")
    assert "1 passed, 0 failed" in result.stdout, result.stdout + result.stderr
    assert "missed map: bar.sync at line 24" in result.stdout
    assert "bar.sync: 1 of 2 deletions caught" in result.stdout
    assert "fence: 1 of 1 deletions caught" in result.stdout


def test_no_cases_is_a_failure(tmp_path: Path) -> None:
    assert replay(tmp_path).returncode == 1


def test_counters_are_json(tmp_path: Path) -> None:
    write_case(tmp_path / "first")
    write_case(tmp_path / "second")
    path = tmp_path / "counters.json"
    assert replay(tmp_path, MOD_EMULATOR_COUNTERS=str(path)).returncode == 0
    counters = json.loads(path.read_text())
    assert counters["kernels"]["add"]["launches"] == 2
    assert counters["driver"]["bytes_to_host"] == 64


@pytest.fixture(scope="module")
def cases(tmp_path_factory: pytest.TempPathFactory) -> Path:
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, HERE / "make_cases.py", folder], check=True)
    return folder


def test_tritons_cases(cases: Path) -> None:
    result = replay(cases, MOD_EMULATOR_SM="90")
    assert "5 passed, 0 failed" in result.stdout, result.stdout + result.stderr
    assert "wgmma" in (cases / "triton_sm90_matmul_f16_transposed/kernel.ptx").read_text()
    for kind in ("matmul", "attention"):
        ptx = (cases / f"triton_sm90_specialised_{kind}/kernel.ptx").read_text()
        assert all(word in ptx for word in ("setmaxnreg.dec", "setmaxnreg.inc", "cp.async.bulk.tensor"))


POLL = r"mbarrier\.try_wait\S* (\w+), \[%\w+\], (%\w+);"
PRODUCT = r"wgmma\.mma_async"


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        # The producer, whose polls come first, reuses a stage without waiting for its release.
        (rf"{POLL}(.*?){POLL}", r"mov.pred \1, 1;\3mov.pred \4, 1;", "an arrival counts 1|premature shared write"),
        # A consumer releases a stage while its products still read it.
        (
            r"(wgmma\.wait_group[^;]*;)(.*?mbarrier\.arrive[^;]*;)",
            r"\2\1",
            "premature shared write .* the wgmma at PTX line",
        ),
        # A consumer waits for the wrong parity.
        (rf"(?={POLL}(?:(?!mbarrier).)*{PRODUCT})", r"xor.b32 \2, \2, 1;", "has not been waited for|uninitialised"),
        # It reads its sums while they are in flight.
        (
            rf"({PRODUCT}\S* \{{(%\w+).*?)(?=wgmma\.wait_group)",
            r"\1add.f32 \2, \2, 0f00000000;",
            "premature use of an accumulator",
        ),
    ],
    ids=["stage reused", "stage released early", "wrong parity", "accumulators in flight"],
)
def test_faults_in_a_specialised_matmul_are_caught(old: str, new: str, fault: str, cases: Path, tmp_path: Path) -> None:
    path = shutil.copytree(cases / "triton_sm90_specialised_matmul", tmp_path / "case") / "kernel.ptx"
    ptx = path.read_text()
    faulty = re.sub(old, new, ptx, count=1, flags=re.DOTALL)
    assert faulty != ptx
    path.write_text(faulty)
    result = replay(tmp_path, MOD_EMULATOR_SM="90")
    assert "0 passed, 1 failed" in result.stdout
    assert re.search(fault, result.stderr), result.stderr
