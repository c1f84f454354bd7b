"""How runtimes and tools are timed."""

import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from measure.gauges import Gauge
from mod_mlir._tools import find_tool

Run = Callable[[], Any]
Key = TypeVar("Key")


def time_in_turns(runs: Mapping[Key, Run], rounds: int, seconds: float = math.inf) -> dict[Key, float]:
    """Median milliseconds. Taking turns spreads the machine's drift over everybody.

    A run's `rewind` method, if it has one, is called first and is not timed. After five rounds and `seconds`, no
    more rounds begin.
    """
    times: dict[Key, list[float]] = {key: [] for key in runs}
    os.sync()  # Or the models' files would be written out meanwhile.
    deadline = time.perf_counter() + seconds
    for done in range(rounds):
        if done >= 5 and time.perf_counter() > deadline:
            break
        for key, run in runs.items():
            time.sleep(0.1)  # The last contestant's threads stop spinning.
            getattr(run, "rewind", lambda: None)()
            start = time.perf_counter()
            run()
            times[key].append(1e3 * (time.perf_counter() - start))
    return {key: statistics.median(samples) for key, samples in times.items()}


def time_fastest_settings(settings: Mapping[str, list[Run]], rounds: int, gauge: Gauge) -> dict[str, float]:
    """Each setting must have run before. A short heat picks each runtime's fastest, and those take turns."""
    heat = time_in_turns({run: run for runs in settings.values() if len(runs) > 1 for run in runs}, min(rounds, 2))
    fastest = {name: min(runs, key=lambda run: heat.get(run, 0)) for name, runs in settings.items()}
    times = time_in_turns({"": gauge} | fastest, rounds, seconds=15)
    return {name: times[name] for name in settings}


def time_tool(tool: str, *arguments: str | Path) -> str:
    """Runs a tool, and returns its time and its peak memory."""
    command = ["/usr/bin/time", "--format=%e %M", find_tool(tool), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, kibibytes = done.stderr.split()[-2:]
    return f"{float(seconds):.1f} s, {int(kibibytes) * 1024 / 1e6:.0f} MB"
