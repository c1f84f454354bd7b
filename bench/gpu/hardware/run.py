"""Checks and times mod-mlir on this machine's GPU, within ten minutes. The slow peers are a run of their own.

  sm_90a, sm_80  The numerical checks of test/Gpu, in each variant and again from a graph. Of a large output, the bundle
                 keeps an even sample, and the rest must be finite. Both targets have cubins for an H100; another GPU
                 runs sm_80's PTX.
  calibration    The emulator's calibration cases.
  runtime        Streams, captures, threads and bad indices.
  torch          DLPack, and mod_mlir.torch on CUDA tensors, eager and under torch.cuda.graph.
  kernels        Times matmuls, attention and a norm in each variant, beside torch.mm or SDPA's fastest back end.
  blocks         Tunes and times GPT-2 small's 12 blocks and two of Llama-3-8B's, dense and routed.
  step           Times a decoding step of 32 such Llama blocks, and a copy.
  ncu            The kernels' throughput, occupancy and stalls.
  memcheck, racecheck, synccheck
                 The matmul and attention checks in bf16, under compute-sanitizer.
  peers          Only if named: the blocks again, beside eager PyTorch, torch.compile, ONNX Runtime and TensorRT.

A step is passed, failed, incomplete if its time ran out, or skipped. One with a tool may be not installed, or refused
if the tool fails on an empty kernel. The exit status is 1 if any failed or is incomplete. A fault or a hang costs one
job, which after a fault runs again with blocking launches, to name the kernel.

To time an idea, copy kernels/KERNEL/sm_90a.ptx to a new name there, and edit it. One comes with the bundle: attention
whose consumers take no turns. `bundle --compiler NAME PATH` adds the libraries of another build.
"""

import argparse
import json
import math
import os
import shutil
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from goals import find_goals
from plan import Plan
from steps import PROFILER, STEPS, TOTAL_SECONDS, probe, read_metrics
from workers import Result, Workers, serve

from mod_mlir import Error
from mod_mlir._cuda import identify

PROBE = "probe"
MOST_WORKERS, MOST_LINES = 16, 60


class Report:
    """Prints each result, and rewrites the file, so that a run that is killed leaves all that it has found."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self.header, self.lock = path, header, threading.Lock()
        self.steps: dict[str, Any] = {}

    def begin(self, step: str) -> None:
        print(f"\n== {step}", flush=True)
        self.steps[step] = {"status": "running", "jobs": {}}
        self.write()

    def add(self, step: str, job: str, result: Result) -> None:
        output = result.pop("output", [])
        if STEPS[step].tool == PROFILER and job != PROBE and (launches := read_metrics(output)):
            result["launches"] = launches
        elif output:
            result["output"] = output[-MOST_LINES:]
        words = [f"{key}={result[key]:.4g}" for key in ("microseconds", "error", "tolerance") if result.get(key)]
        message = " ".join(str(result.get("with_blocking_launches", result.get("message", ""))).split())
        with self.lock:
            print(f"{result['status']:7}", job, *words, *[message[:300]] * bool(message), flush=True)
            self.steps[step]["jobs"][job] = result
            self.write()

    def end(self, step: str, status: str, seconds: float) -> None:
        self.steps[step] |= {"status": status, "seconds": round(seconds, 1)}
        self.write()

    def write(self) -> None:
        partial_file = self.path.with_suffix(".part")
        partial_file.write_text(json.dumps(self.header | {"steps": self.steps}, indent=1))
        partial_file.replace(self.path)

    def count(self, step: str) -> Counter[str]:
        return Counter(result["status"] for job, result in self.steps[step]["jobs"].items() if job != PROBE)

    def summarize(self, plan: Plan) -> None:
        rows: dict[str, dict[str, str]] = {}
        for step in self.steps.values():
            for job, result in step["jobs"].items():
                if "microseconds" in result:
                    row, column = job.rsplit(":", 1)
                    mark = "" if result["status"] == "passed" else " (wrong)"
                    rows.setdefault(row, {})[column] = f"{result['microseconds']:.1f}{mark}"
        if rows:
            print("\nMicroseconds" + " on the emulator, which say nothing of a GPU" * self.header["rehearsal"])
        for row, times in rows.items():
            print(f"{row:30}", ", ".join(f"{column} {each}" for column, each in times.items()))
        jobs = {job: result for step in self.steps.values() for job, result in step["jobs"].items()}
        goals = list(find_goals(jobs, plan.targets[0], plan.batch))
        self.header["goals"] = [goal._asdict() for goal in goals]
        self.write()
        print()
        for goal in goals:
            print(f"{goal.name:70} {goal.measured:5.2f}, goal {goal.wanted}")
        print()
        for name, step in self.steps.items():
            counts = ", ".join(f"{count} {status}" for status, count in self.count(name).items())
            print(f"{name:12} {step['status']:14} {step['seconds']:6.1f} s  {counts}")


def run_step(name: str, plan: Plan, report: Report, deadline: float) -> str:
    step = STEPS[name]
    jobs, tool = step.list_jobs(plan), list(step.tool)
    found = tool and shutil.which(tool[0], path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if not jobs or (tool and not found and not plan.is_rehearsal):
        return "not installed" if jobs else "skipped"
    workers = Workers(
        command=[*([found, *tool[1:]] if found else []), sys.executable, *sys.argv, f"--serve={name}", "--jobs"],
        report=partial(report.add, name),
        count=1 if step.is_timed else min(len(os.sched_getaffinity(0)), MOST_WORKERS),
        deadline=deadline,
        job_seconds=math.inf if plan.is_rehearsal else step.job_seconds,
        under_tool=bool(tool),
    )
    if tool:
        workers.run([PROBE])
        if report.steps[name]["jobs"][PROBE]["status"] == "failed":
            return "refused"
    # Without its tool, a rehearsal shows only that the step's command works.
    workers.run(jobs[:1] if tool and not found else jobs)
    counts = report.count(name)
    if counts["failed"] or counts["not reached"]:
        return "failed" if counts["failed"] else "incomplete"
    return "not installed" if tool and not found else "passed" if counts["passed"] else "skipped"


def parse_arguments() -> argparse.Namespace:
    def at_least(least: int, text: str) -> int:
        if not text.isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least}, got '{text}'")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(), metavar="FOLDER", help="where to write results.json")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=[name for name in STEPS if name != "peers"])
    parser.add_argument("--lengths", nargs="+", type=partial(at_least, 8), help="the tokens to time: 1024 and 8192")
    parser.add_argument("--runs", type=partial(at_least, 1), help="how often to time each: 20")
    parser.add_argument("--rehearse", action="store_true", help="for the emulator: no time limits, PyTorch on the CPU")
    parser.add_argument("--bundle", type=Path, default=Path(__file__).resolve().parent, help=argparse.SUPPRESS)
    parser.add_argument("--serve", choices=STEPS, help=argparse.SUPPRESS)
    parser.add_argument("--jobs", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.lengths = args.lengths or ([16] if args.rehearse else [1024, 8192])
    args.runs = args.runs or (1 if args.rehearse else 20)
    return args


def main() -> int:
    args = parse_arguments()
    device, capability = identify()
    plan = Plan(args.bundle, capability, args.lengths, args.runs, args.rehearse)
    if args.serve:
        serve(lambda job: probe() if job == PROBE else STEPS[args.serve].run_job(plan, job), args.jobs)
        return 0

    args.results.mkdir(parents=True, exist_ok=True)
    header = {"device": device, "capability": capability, "rehearsal": args.rehearse}
    report = Report(args.results / "results.json", header | json.loads((args.bundle / "bundle.json").read_text()))
    # A step gets the time that earlier ones left over, and its share of that of the steps that were left out.
    shares = sum(STEPS[name].seconds for name in args.steps)
    deadline = math.inf if args.rehearse else time.monotonic()
    for name in args.steps:
        start, deadline = time.monotonic(), deadline + STEPS[name].seconds / shares * TOTAL_SECONDS
        report.begin(name)
        status = run_step(name, plan, report, deadline)
        report.end(name, status, time.monotonic() - start)
    report.summarize(plan)
    return any(step["status"] in ("failed", "incomplete") for step in report.steps.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
