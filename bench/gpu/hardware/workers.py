"""Running jobs in other processes, so that a fault, a crash or a hang costs only the job that met it."""

import gc
import json
import math
import os
import select
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from mod_mlir import Error
from mod_mlir._cuda import call, primary_context

Result = dict[str, Any]
MARK = "result: "


class UnavailableError(Exception):
    """This machine lacks what a job needs."""


def attempt(function: Callable[[str], Result], job: str) -> Result:
    """A job fails by raising, or by returning an `error` above its `tolerance`."""
    try:
        result = function(job)
    except (UnavailableError, ModuleNotFoundError) as reason:
        return {"status": "skipped", "message": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "message": f"{type(error).__name__}: {error}"}
    if not math.isfinite(result.get("error", 0)):
        return result | {"status": "failed", "error": None, "message": "NaN, infinite or unequal where it must not be"}
    return result | {"status": "passed" if result.get("error", 0) <= result.get("tolerance", 0) else "failed"}


def serve(function: Callable[[str], Result], jobs: list[str]) -> None:
    """A worker's life. It ends early after a fault, which every later call in the process would return."""
    with primary_context():
        for job in jobs:
            gc.collect()  # A model that was freed during a later job's capture would spoil it.
            start, result = time.monotonic(), attempt(function, job)
            try:
                call("cuCtxSynchronize")
            except Error as error:
                result = {"message": str(error)} | result | {"status": "failed", "faulted": True}
            print(f"\n{MARK}{json.dumps(result | {'seconds': round(time.monotonic() - start, 3)})}", flush=True)
            if "faulted" in result:
                os._exit(1)


@dataclass
class Workers:
    """Processes that `serve` the jobs that follow `command`. Each result goes to `report`, from any thread."""

    command: list[str]
    report: Callable[[str, Result], None]
    count: int
    deadline: float
    job_seconds: float
    under_tool: bool = False
    """A tool gives its verdict as it exits, so each job is then a process."""

    def run(self, jobs: list[str]) -> None:
        shares = [[job] for job in jobs] if self.under_tool else [jobs[i :: self.count] for i in range(self.count)]
        with ThreadPoolExecutor(self.count) as threads:
            try:
                list(threads.map(self._run_share, shares))
            except BaseException:
                self.deadline = 0
                raise

    def _run_share(self, jobs: list[str]) -> None:
        while jobs and time.monotonic() < self.deadline:
            for result in self._run_process(jobs[:]):
                if "faulted" in result and not self.under_tool:
                    for again in self._run_process(jobs[:1], CUDA_LAUNCH_BLOCKING="1"):
                        result["with_blocking_launches"] = again.get("message", again["status"])
                self.report(jobs.pop(0), result)
        for job in jobs:
            self.report(job, {"status": "not reached"})

    def _run_process(self, jobs: list[str], **settings: str) -> Iterator[Result]:
        """The results of the first jobs: of at least one, unless the deadline passes."""
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen([*self.command, *jobs], env=os.environ | settings, process_group=0, **pipes) as process:
            result: Result = {}
            output: list[str] = []
            try:
                for line in self._read(process):
                    if not line.startswith(MARK):
                        output += [line] if line else []
                        continue
                    result = json.loads(line.removeprefix(MARK))
                    if not self.under_tool:
                        yield result | ({"output": output} if output else {})
                        jobs.pop(0)
                        if "faulted" in result or not jobs:
                            return
                        result, output = {}, []
                if process.wait() or not result:
                    result = {"message": f"exit status {process.returncode}"} | result | {"status": "failed"}
            except TimeoutError:
                if time.monotonic() > self.deadline:
                    return
                result = {"status": "failed", "message": f"no result after {self.job_seconds} seconds"}
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            yield result | {"output": output}

    def _read(self, process: subprocess.Popen[bytes]) -> Iterator[str]:
        assert process.stdout
        start, rest = time.monotonic(), b""
        while time.monotonic() <= min(start + self.job_seconds, self.deadline):
            if not select.select([process.stdout], [], [], 0.2)[0]:
                continue
            if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                return
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")
                start = time.monotonic() if line.startswith(MARK.encode()) else start
        raise TimeoutError
