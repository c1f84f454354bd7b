"""Times the forward and backward passes of GPT-2 small's 12 blocks, and measures their memory, beside PyTorch."""

import argparse
import ctypes
import gc
import json
import multiprocessing
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn

from measure.agreement import TOLERANCE, find_error
from measure.gauges import measure_peak
from measure.timing import time_in_turns
from mod_mlir import Launch
from mod_mlir._tools import run_tool
from mod_mlir.torch import Module
from mod_mlir.torch._export import export
from models.folders import open_folder
from models.torch_blocks import build_gpt2, draw_gpt2_input

Name = tuple[str, str]
OURS, EAGER, COMPILED = "mod-mlir", "PyTorch, eager", "torch.compile"
IN_BF16 = "mod-mlir, bf16"
QUICK = [("dense", OURS), ("dense", IN_BF16), ("topk", OURS), ("topk", IN_BF16)]
EVERYONE = [("dense", EAGER), *QUICK[:2], ("topk", EAGER), ("topk", COMPILED), *QUICK[2:]]


class Step:
    """Drops the last gradients, and computes those of every parameter."""

    def __init__(self, model: nn.Module, x: Tensor, parameters: dict[str, Tensor]) -> None:
        self.model, self.x, self.parameters = model, x, parameters
        self.gradient = torch.randn(x.shape, generator=torch.Generator().manual_seed(2))

    def __call__(self) -> None:
        self.model.zero_grad()
        y = self.model(self.x)
        (y["output"] if isinstance(y, dict) else y).backward(self.gradient)


def prepare(names: Iterable[Name], args: argparse.Namespace, source: Path) -> dict[Name, Step]:
    """Exports the dense model to `source`, unless it is there."""
    torch.set_num_threads(args.threads)
    x = draw_gpt2_input(args.length)
    with torch.no_grad():
        dense, routed = build_gpt2(x)
    if not source.exists():
        export(dense, x[:, :16], source, dropout=False)

    def rename(name: str) -> str:
        return name.removeprefix("blocks.").replace("routers.", "mod.router.")

    steps = {}
    for kind, runtime in names:
        model = dense if kind == "dense" else routed
        parameters = {rename(name): parameter for name, parameter in model.named_parameters()}
        if runtime in (OURS, IN_BF16):
            routing, precision = {"preset": "paper"} if kind == "topk" else None, "bf16" if runtime == IN_BF16 else None
            model = Module(source, routing=routing, recompute=args.recompute, precision=precision)
            model.load_state_dict({name: parameters[name].view_as(each) for name, each in model.named_parameters()})
            parameters = dict(model.named_parameters())
        steps[kind, runtime] = Step(torch.compile(model) if runtime == COMPILED else model, x, parameters)
    return steps


def check_agreement(steps: dict[Name, Step]) -> None:
    expected: dict[str, dict[str, Tensor]] = {}
    for (kind, runtime), step in steps.items():
        if runtime == IN_BF16:  # Its routers may take other tokens.
            continue
        step()
        gradients = {name: parameter.grad.flatten() for name, parameter in step.parameters.items()}
        for name, reference in expected.setdefault(kind, gradients).items():
            error = find_error(gradients[name].numpy(), reference.numpy())
            if not error < TOLERANCE:
                raise SystemExit(f"error: {runtime} differs from PyTorch by {error:.2g} in the {kind} model's {name}")


def measure_memory(name: Name, args: argparse.Namespace, source: Path) -> float:
    """The most MB that three steps add to a process that holds the parameters. It should be a new one."""

    def read(field: str) -> float:
        return float(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024e-6

    step = prepare([name], args, source)[name]
    if name[1] == COMPILED:  # Its compiler runs in the process, and should not count.
        step()
        step.model.zero_grad()
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # Nor should the modules that this imports.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read("VmRSS")
    for _ in range(3):
        step()
    return read("VmHWM") - before


def print_profile(step: Step, peak: float, rounds: int) -> None:
    """Launches of one kernel with the same work are one row, and each launch's time is its median."""
    runs, rest = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        with step.model.profile() as entries:
            step()
        runs.append([(entry.split(".")[0], launch) for entry, launches in entries.items() for launch in launches])
        rest.append(time.perf_counter() - start - sum(launch.seconds for _, launch in runs[-1]))
    rows: dict[tuple[str, str, int], list[Launch]] = defaultdict(list)
    for samples in zip(*runs, strict=True):
        entry, launch = samples[0]
        seconds = statistics.median(sample.seconds for _, sample in samples)
        rows[entry, launch.kernel, launch.work].append(launch._replace(seconds=seconds))
    times = {key: sum(launch.seconds for launch in launches) for key, launches in rows.items()}
    print("| Pass | Kernel | First node | Launches | Work of each | ms | Share of the FMA peak |")
    print("|---|---|---|--:|--:|--:|--:|")
    for key in sorted(rows, key=lambda key: -times[key]):
        (entry, kernel, work), count = key, len(rows[key])
        share = f"{2e-9 * work * count / times[key] / peak:.0%}" if re.match("matmul|outer|attention", kernel) else ""
        print(f"| {entry} | {kernel} | {rows[key][0].node} | {count} | {work:,} | {1e3 * times[key]:.1f} | {share} |")
    print(f"| | Outside the kernels | | | | {1e3 * statistics.median(rest):.1f} | |")


def print_tables(times: dict[Name, float], memory: dict[Name, float], flops: dict[str, float], peak: float) -> None:
    print("| Model | Runtime | ms | Share of the FMA peak | Peak memory, MB |\n|---|---|--:|--:|--:|")
    for name, milliseconds in times.items():
        floor = 3 * flops["dense_flops" if name[0] == "dense" else "routed_flops"] / peak / 1e6
        megabytes = f"{memory[name]:.0f}" if name in memory else ""
        print(f"| {name[0]} | {name[1]} | {milliseconds:.0f} | {floor / milliseconds:.0%} | {megabytes} |")
    print("\n| Speed-up | |\n|---|--:|")
    for kind in ("dense", "topk"):
        if peers := [ms for name, ms in times.items() if name[0] == kind and name[1] in (EAGER, COMPILED)]:
            print(f"| mod-mlir over PyTorch's fastest, {kind} | {min(peers) / times[kind, OURS]:.2f} |")
        print(f"| mod-mlir, bf16 over f32, {kind} | {times[kind, OURS] / times[kind, IN_BF16]:.2f} |")
    print(f"| mod-mlir, topk over dense | {times['dense', OURS] / times['topk', OURS]:.2f} |")


def run(args: argparse.Namespace, source: Path) -> None:
    names = QUICK if args.quick else EVERYONE
    steps = prepare(names, args, source)
    check_agreement(steps)
    report = f"--mod-report=format=json batch=1 sequence={args.length}"
    flops = json.loads(run_tool("mod-opt", source, "--mod-convert=preset=paper", report))
    peak = measure_peak(args.threads)
    times = time_in_turns(steps, args.rounds)
    print(f"1 x {args.length} tokens, f32, {args.threads} threads; FMA peak {peak:.0f} GFLOP/s;", end=" ")
    print(f"PyTorch {torch.__version__}\n")
    if args.profile:
        print_profile(steps[args.profile, IN_BF16 if args.bf16 else OURS], peak, args.rounds)
        print()
    memory = {}
    for name in names if args.memory or not args.quick else []:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            memory[name] = process.submit(measure_memory, name, args, source).result()
    print_tables(times, memory, flops["total"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--recompute", default="", help="the blocks that mod-mlir recomputes, or all")
    parser.add_argument("--quick", action="store_true", help="only time mod-mlir, and check nothing")
    parser.add_argument("--memory", action="store_true", help="measure memory in spite of --quick")
    parser.add_argument("--profile", nargs="?", const="topk", choices=["topk", "dense"], help="time each kernel")
    parser.add_argument("--bf16", action="store_true", help="profile that precision")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the exported model there for the next run")
    args = parser.parse_args()
    with open_folder(args.keep) as folder:
        run(args, folder / "training-blocks.onnx")


if __name__ == "__main__":
    main()
