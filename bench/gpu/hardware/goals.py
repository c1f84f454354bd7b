"""The ratios that the kernels are meant to reach, from the jobs that passed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from workers import Result


class Goal(NamedTuple):
    name: str
    measured: float
    wanted: float


def find_goals(jobs: Mapping[str, Result], target: str, batch: str) -> Iterator[Goal]:
    times = {
        job: each["microseconds"] for job, each in jobs.items() if each["status"] == "passed" and "microseconds" in each
    }
    for job, ours in times.items():
        case, _, runtime = job.rpartition(":")
        if runtime != target:
            continue
        if case.startswith("step"):
            yield Goal(f"{case}, of the bandwidth", jobs[job]["share_of_bandwidth"], 0.8)
        # cuBLAS has no GELU to time.
        elif case.startswith(("matmul", "attention")) and "gelu" not in case and f"{case}:torch" in times:
            tuned = min([ours, *jobs[job].get("microseconds_by_tiling", {}).values()])
            yield Goal(f"{case}, of PyTorch's speed", times[f"{case}:torch"] / tuned, 0.9)
        elif case.endswith(f":routed:{batch}"):
            rivals = {"torch.compile": (f"{case}:torch.compile", 1.2), "dense": (job.replace("routed", "dense"), 1.65)}
            for name, (rival, wanted) in rivals.items():
                if rival in times:
                    yield Goal(f"{case}, times the speed of {name}", times[rival] / ours, wanted)
