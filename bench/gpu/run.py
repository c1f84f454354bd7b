"""Checks and times mod-mlir on this machine's GPU, within ten minutes. Runs from a bundle, and needs only NumPy."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import timing

import mod_mlir
from mod_mlir._cuda import primary_context

HERE = Path(__file__).resolve().parent
SKIPPED = 77
SANITIZERS = ("memcheck", "racecheck", "synccheck")
# Each step's most seconds.
STEPS = {"calibration": 20, "numerics": 80, **dict.fromkeys(SANITIZERS, 45), "mod-mlir": 40}
PEERS = {"torch": 35, "torch.compile": 140, "onnxruntime": 35, "tensorrt": 110}


def is_close(got: Any, expected: Any, tolerance: float) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(got, expected))
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True))


def replay(library: Path, tiling: str) -> None:
    """Runs the checks that were recorded beside `library`."""
    os.environ["MOD_GPU_TILES"] = tiling
    model = mod_mlir.load(library)
    for path in sorted(library.parent.glob("*.npz")):
        check = dict(np.load(path))
        where, tolerance = check.pop("where"), float(check.pop("tolerance"))
        got = model(**{key.removeprefix("input:"): array for key, array in check.items() if key.startswith("input:")})
        for name, output in got.items():
            expected = check.get(f"output:{name}")
            if expected is not None and not is_close(output[where], expected[where], tolerance):
                raise mod_mlir.Error(f"{path.name}: output '{name}' is off by more than {tolerance:.2g}")


def check_numerics(seconds: float | None) -> int:
    """With a limit, checks a fixed random sample that fits it."""
    jobs = [
        (library, tiling)
        for library in sorted(check.with_name("model.so") for check in HERE.glob("*/*/0.npz"))
        for tiling in "012"
        if tiling == "0" or f"_v{tiling}(".encode() in library.read_bytes()
    ]
    random.Random(0).shuffle(jobs)
    start, passed, failed = time.monotonic(), 0, 0
    # Holding the context spares each model the time to make one.
    with primary_context():
        for library, tiling in jobs:
            if seconds and time.monotonic() - start > seconds:
                break
            try:
                replay(library, tiling)
                passed += 1
            except mod_mlir.Error as error:
                print(f"FAIL {library.parent.name}, tiling {tiling}: {error}")
                failed += 1
    print(f"{passed} passed, {failed} failed, {len(jobs) - passed - failed} not reached")
    return 0 if passed and not failed else 1


def run_step(step: str, args: argparse.Namespace) -> int:
    if step == "numerics" or step in SANITIZERS:
        return check_numerics(STEPS[step] / 2 if step in SANITIZERS else None)
    plan = timing.Plan(HERE / "models", args.lengths, args.runs, "cpu" if args.rehearse else "cuda")
    try:
        timing.time_runtime(plan, step)
    except (timing.UnavailableError, ModuleNotFoundError) as reason:
        print(reason)
        return SKIPPED
    return 0


def start_step(step: str, seconds: int | None) -> str:
    """Each step is a process, so that a fault or a hang spares the rest."""
    command: list[str | Path] = [sys.executable, "-u", __file__, *sys.argv[1:], f"--within={step}"]
    if step == "calibration":
        command = [sys.executable, "-u", HERE / "replay.py", HERE / "calibration"]
    if step in SANITIZERS:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if not sanitizer:
            return "skipped: compute-sanitizer is not installed"
        # A cubin for another generation of GPU is refused, which is no fault.
        command = [sanitizer, f"--tool={step}", "--error-exitcode=1", "--report-api-errors=no", *command]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return {0: "passed", SKIPPED: "skipped"}.get(process.wait(seconds), "FAILED")
        except subprocess.TimeoutExpired:
            return "ran out of time" if step in PEERS else "FAILED: ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    steps = STEPS | PEERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=steps, default=list(steps))
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 8192])
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--rehearse", action="store_true", help="for the emulator: no time limits, peers on the CPU")
    parser.add_argument("--within", choices=steps, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.within:
        return run_step(args.within, args)
    outcomes = {}
    for step in args.steps:
        print(f"\n== {step}", flush=True)
        outcomes[step] = start_step(step, None if args.rehearse else steps[step])
    print("", *(f"{step:14} {outcome}" for step, outcome in outcomes.items()), sep="\n")
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
