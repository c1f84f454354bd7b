"""Repeats the study of the Mixture-of-Depths paper on byte-level models. Run it again to resume."""

import argparse
import gzip
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mod_mlir._tools import run_tool
from mod_mlir.torch import Module, RouterMetrics
from paper.report import report
from paper.runs import VARIANTS, Run, list_runs
from train_bytes import ByteModel, compute_loss

BATCH, LENGTH, HELD_OUT, MOST_PASSES = 8, 256, 1024, 4
ROUTER_WEIGHT, TIMED_STEPS = 0.1, 15


def read_windows(path: Path) -> tuple[Tensor, Tensor]:
    """For training, and held out. No two share a byte."""
    data = gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".dz") else path.read_bytes()
    windows = torch.frombuffer(bytearray(data), dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH + 1)
    windows = windows[np.random.default_rng(0).permutation(len(windows))]
    return windows[HELD_OUT:], windows[:HELD_OUT]


def count_flops(module: Module, width: int) -> float:
    """Of a forward pass, for each byte. The predictors are left out, as top-k does not need them."""
    with tempfile.TemporaryDirectory() as folder:
        module.save(path := Path(folder, "model.mlir"), **({"select": "topk"} if module.select else {}))
        found = json.loads(run_tool("mod-opt", path, f"--mod-report=format=json sequence={LENGTH}"))
    return float(found["total"]["routed_flops"]) / LENGTH + 2 * width * 256


def evaluate(module: Module, windows: Tensor, has_rule: bool) -> tuple[float, RouterMetrics]:
    """Bits per byte."""
    losses, metrics = [], RouterMetrics()
    with torch.no_grad():
        for batch in windows.split(32):
            losses.append(compute_loss(module, batch.long()).item())
            metrics = sum(module.router_metrics().values() if has_rule else (), metrics)
    return statistics.mean(losses) / math.log(2), metrics


class Learner:
    """A run's model and optimiser."""

    def __init__(self, run: Run) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(run.seed)
        self.width, blocks = run.size
        options = {name: each | {"seed": run.seed} for name, each in VARIANTS[run.variant].items()}
        self.rule = options.get("routing", {}).get("select")
        model, example = ByteModel(blocks, self.width, 0), torch.zeros(2, 8, dtype=torch.long)
        self.module = Module.from_torch(model, example, select=self.rule and "topk", **options)
        matrices = [each for each in self.module.parameters() if each.ndim > 1]
        rest = [each for each in self.module.parameters() if each.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def step(self, windows: Tensor, rate: float) -> None:
        """`rate` is a share of the peak learning rate."""
        for group in self._optimizer.param_groups:
            group["lr"] = rate * 0.04 / self.width**0.5
        loss = compute_loss(self.module, windows.long())
        (loss + ROUTER_WEIGHT * self.module.router_loss() if self.rule else loss).backward()
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1)
        self._optimizer.step()
        self._optimizer.zero_grad()


def train(run: Run, text: Path, scale: float) -> dict[str, Any]:
    learner, (windows, held_out) = Learner(run), read_windows(text)
    module, flops = learner.module, count_flops(learner.module, learner.width)
    steps = max(round(scale * run.flops / (3 * flops * BATCH * LENGTH)), 1)
    if steps * BATCH > MOST_PASSES * len(windows):
        raise SystemExit(f"error: {text} is too short: {run.name} would see it more than {MOST_PASSES} times")
    random = np.random.default_rng(run.seed)
    order = np.concatenate([random.permutation(len(windows)) for _ in range(MOST_PASSES)])
    for step in range(steps):
        rate = min(20 * (step + 1) / steps, 1, 2 * (1 - step / steps))
        learner.step(windows[order[step * BATCH : (step + 1) * BATCH]], rate)

    bits, metrics = evaluate(module, held_out, bool(learner.rule))
    result: dict[str, Any] = {"bits": bits, "flops": flops, "steps": steps}
    result["parameters"] = sum(each.numel() for name, each in module.named_parameters() if ".predictor." not in name)
    if learner.rule:
        module.select = learner.rule
        return result | {"confusion": astuple(metrics), "causal_bits": evaluate(module, held_out, False)[0]}
    return result


def time_steps(runs: Iterable[Run], text: Path) -> dict[Run, float]:
    """Milliseconds on one thread, with the models taking turns and nothing else training."""
    models, batch = {run: Run(run.variant, size=run.size) for run in runs}, read_windows(text)[1][:BATCH]
    learners = {model: Learner(model) for model in dict.fromkeys(models.values())}
    times = defaultdict(list)
    for _, (model, learner) in itertools.product(range(TIMED_STEPS), learners.items()):
        start = time.perf_counter()
        learner.step(batch, 0.01)
        times[model].append(time.perf_counter() - start)
    return {run: 1e3 * statistics.median(times[model]) for run, model in models.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about 40 MB, such as /usr/share/dictd/gcide.dict.dz of dict-gcide")
    parser.add_argument("folder", type=Path, help="for each run's result, and for study.svg")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every budget")
    parser.add_argument("--processes", type=int, default=2, help="each trains one model at a time, on one thread")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    paths = {run: args.folder / f"{run.name}-{args.scale:g}.json" for run in list_runs()}
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {pool.submit(train, run, args.text, args.scale): run for run, path in paths.items() if not path.exists()}
        try:
            for left, job in zip(reversed(range(len(jobs))), as_completed(jobs), strict=True):
                partial = paths[jobs[job]].with_suffix(".partial")
                partial.write_text(json.dumps(job.result()))
                partial.replace(paths[jobs[job]])
                print(f"{jobs[job].name} is done; {left} left", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    times = time_steps(paths, args.text)
    results = {run: json.loads(path.read_text()) | {"step_ms": times[run]} for run, path in paths.items()}
    report(results, args.scale, args.folder / "study.svg")


if __name__ == "__main__":
    main()
