"""The steps of a run on a GPU. Only those that need PyTorch import it, in their workers."""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import checks
import kernel_times
import replay
import step_times
from plan import TARGETS, Plan
from scenarios import SCENARIOS
from workers import Result

import mod_mlir
from mod_mlir._cuda import allocate, call, create

# A cubin for another generation of GPU is refused, which is no fault.
SANITIZER = ("compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=10")
SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "ComputeWorkloadAnalysis", "WarpStateStats")
# The clocks stay as they are, as others may share the machine.
PROFILER = ("ncu", "--clock-control=none", "--csv", "--page=raw", *(f"--section={each}" for each in SECTIONS))
# Of ten minutes, this leaves some for unpacking.
TOTAL_SECONDS = 545
PEERS = ("torch.compile", "torch", "onnxruntime", "tensorrt")
EMPTY_KERNEL = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }\n"


@dataclass(frozen=True)
class Step:
    list_jobs: Callable[[Plan], list[str]]
    run_job: Callable[[Plan, str], Result]
    seconds: int
    job_seconds: int
    is_timed: bool = False
    """Its jobs then have the GPU to themselves."""
    tool: tuple[str, ...] = ()


def probe() -> Result:
    """Nothing here can be wrong, so a tool that fails on it does not work on this machine."""
    function = create("cuModuleGetFunction", create("cuModuleLoadData", EMPTY_KERNEL), b"empty")
    allocate(4)
    call("cuLaunchKernel", function, 1, 1, 1, 32, 1, 1, 0, None, None, None)
    return {}


def read_metrics(output: list[str]) -> list[dict[str, str]]:
    """Each launch's row of ncu's table, whose first row holds the units."""
    units, *launches = list(csv.DictReader(line for line in output if line.startswith('"'))) or [{}]
    return [{name: f"{value} {units.get(name) or ''}".strip() for name, value in launch.items()} for launch in launches]


def list_numerics(target: str, plan: Plan) -> list[str]:
    return checks.find_cases(plan, target, "run", "decode")


def list_products(plan: Plan) -> list[str]:
    """The cases of one matmul or attention, whose operands and results have bounds of their own."""
    jobs = [job for target in plan.targets for job in list_numerics(target, plan)]
    return [job for job in jobs if re.search(r"(matmul|attention).*bf16", job)]


def list_calibration(plan: Plan) -> list[str]:
    targets = {
        path.parent.name: json.loads(path.read_text())["target"]
        for path in plan.bundle.glob("calibration/*/launch.json")
    }
    names = (name for name, target in targets.items() if replay.supports(plan.capability, target))
    return sorted(names, key=lambda name: (targets[name] == "sm_80", name))


def calibrate(plan: Plan, job: str) -> Result:
    folder = plan.bundle / "calibration" / job
    replay.replay(folder, json.loads((folder / "launch.json").read_text()), (folder / "kernel.ptx").read_bytes())
    return {}


def list_scenarios(plan: Plan) -> list[str]:
    return [f"{name}:{target}" for target in plan.targets for name in SCENARIOS]


def run_scenario(plan: Plan, job: str) -> Result:
    name, target = job.split(":")
    SCENARIOS[name](mod_mlir.load(plan.bundle / "runtime" / f"{target}.so"))
    return {}


def list_torch(plan: Plan) -> list[str]:
    cases = [case for target in plan.targets for case in checks.find_cases(plan, target, "train")]
    return [f"dlpack:{target}" for target in plan.targets] + [
        f"{use}:{case}" for case in cases for use in ("eager", "graph")
    ]


def run_in_torch(plan: Plan, job: str) -> Result:
    import pytorch

    use, *name, target = job.split(":")
    if use == "dlpack":
        return pytorch.check_dlpack(plan, target)
    return pytorch.check_training(plan, name[0], target, captures=use == "graph")


def list_blocks(peers: tuple[str, ...], plan: Plan) -> list[str]:
    """The goals' batch comes first. Llama has no other size, and only sm_90a and PyTorch run it."""
    runtimes = (*plan.targets[:1], *peers) if peers else plan.targets
    cases = [("gpt2", plan.batch), ("llama", plan.batch), *(("gpt2", f"1x{length}") for length in plan.lengths)]
    return [
        f"{name}:{form}:{size}:{runtime}"
        for runtime in runtimes
        for name, size in cases
        for form in ("routed", "dense")
        if name == "gpt2" or (plan.capability == 90 and runtime.startswith(("sm_90a", "torch")))
    ]


def time_blocks(plan: Plan, job: str) -> Result:
    import block_times

    name, form, size, runtime = job.split(":")
    batch, length = map(int, size.split("x"))
    return block_times.time_blocks(plan, name, form, batch, length, runtime)


def list_profiles(plan: Plan) -> list[str]:
    return [f"{name}:{max(plan.lengths)}:{plan.targets[0]}" for name in kernel_times.KERNELS]


# Each has its most seconds, and those for one job. None of them comes from a measurement.
STEPS = {
    **{target: Step(partial(list_numerics, target), checks.replay_case, 55, 25) for target in TARGETS},
    "calibration": Step(list_calibration, calibrate, 20, 15),
    "runtime": Step(list_scenarios, run_scenario, 20, 15),
    "torch": Step(list_torch, run_in_torch, 45, 40),
    "kernels": Step(kernel_times.list_jobs, kernel_times.time_kernel, 130, 30, is_timed=True),
    "blocks": Step(partial(list_blocks, ()), time_blocks, 90, 45, is_timed=True),
    "step": Step(step_times.list_jobs, step_times.time_step, 25, 25, is_timed=True),
    "ncu": Step(list_profiles, kernel_times.launch_once, 60, 30, is_timed=True, tool=PROFILER),
    **{
        tool: Step(list_products, checks.replay_case, 35, TOTAL_SECONDS, tool=(*SANITIZER, f"--tool={tool}"))
        for tool in ("memcheck", "racecheck", "synccheck")
    },
    "peers": Step(partial(list_blocks, PEERS), time_blocks, TOTAL_SECONDS, 150, is_timed=True),
}
