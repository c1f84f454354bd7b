"""Fits pretrained models with mod-fit, and scores and times the results on data that the fit never saw."""

import argparse
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch

import mod_mlir
from fit_tasks import TASKS, Batch, Runner, Task, score
from hub_models import fetch

# How many samples are scored, and how many of them ONNX Runtime runs too.
SAMPLES = {"classifier": (872, 872), "embedder": (2048, 2048), "language": (64, 8)}


def compiled(path: Path, threads: int, precision: str | None = None) -> Runner:
    model = mod_mlir.compile(path, precision=precision, threads=threads)
    return lambda batch: torch.from_numpy(next(iter(model(**batch).values())))


def in_onnxruntime(path: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {name: each.numpy() for name, each in batch.items()})[0])


def warm_up(runner: Runner, batch: Batch) -> Runner:
    runner({name: each[:1] for name, each in batch.items() if name != "labels"})
    return runner


def run(task: Task, args: argparse.Namespace) -> None:
    dense, name = fetch(task.model), task.model.rpartition("/")[2]
    fitted, start = args.keep / f"{name}.onnx", time.monotonic()
    budget = {"flops": args.flops or task.flops, "minutes": args.minutes or task.minutes}
    result = mod_mlir.fit(dense, fitted, **task.get_options(args.data, args.keep), **budget, threads=args.threads)
    minutes = (time.monotonic() - start) / 60

    count, shared = SAMPLES[task.kind]
    batches, paths = task.load_test(args.data, count), {"dense": dense, "fitted": fitted}
    if task.kind != "language":  # Its windows have no padding.
        paths["unpadded"] = args.keep / "unpadded.onnx"
        mod_mlir.convert(dense, paths["unpadded"], blocks="all", capacity=1, keys="routed")
    runners = {key: warm_up(compiled(path, args.threads), batches[0]) for key, path in paths.items()}
    found = score(task, runners, batches)
    speed_up = min(each.seconds for key, each in found.items() if key != "fitted") / found["fitted"].seconds

    both = {"dense": runners["dense"], "ours": runners["fitted"], "theirs": in_onnxruntime(fitted, args.threads)}
    same = score(task, both, task.load_test(args.data, shared))
    cells = [name, f"{minutes:.1f}", str(result.steps), f"{budget['flops']}", f"{speed_up:.2f}"]
    cells += [found["dense"].show_merit(), found["fitted"].show_merit(), found["fitted"].show_divergence()]
    cells.append(f"{same['ours'].show_merit()}, {same['theirs'].show_merit()}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_{train,dev}.tsv and wikitext2_{valid,test}.txt")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--flops", type=float, help="instead of each model's own budget")
    parser.add_argument("--minutes", type=float, help="instead of each model's own time")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the fitted models there")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| Model | Minutes | Steps | `--flops` | Speed-up | Dense | Fitted | KL | Ours, ONNX Runtime |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        args.keep = args.keep or Path(folder)
        args.keep.mkdir(parents=True, exist_ok=True)
        for name in args.models:
            run(TASKS[name], args)


if __name__ == "__main__":
    main()
