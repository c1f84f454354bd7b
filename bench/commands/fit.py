"""Fits pretrained models with mod-fit, and scores and times the results on data that the fit never saw."""

import argparse
import time
from pathlib import Path

import torch

import mod_mlir
from measure.quality import TASKS, Task, create_parser, in_mod_mlir, in_onnxruntime, score, warm_up
from models.folders import open_folder
from models.hub import fetch

# How many samples are scored, and how many of them ONNX Runtime runs too.
SAMPLES = {"classifier": (872, 872), "embedder": (2048, 2048), "language": (64, 8)}


def run(task: Task, args: argparse.Namespace, folder: Path) -> None:
    dense, fitted = fetch(task.model), folder / f"{task.name}.onnx"
    start = time.monotonic()
    budget = {"flops": args.flops or task.flops, "minutes": args.minutes or task.minutes}
    result = mod_mlir.fit(dense, fitted, **task.get_options(args.data, folder), **budget, threads=args.threads)
    minutes = (time.monotonic() - start) / 60

    count, shared = SAMPLES[task.kind]
    batches, paths = task.load_test(args.data, count), {"dense": dense, "fitted": fitted}
    if task.kind != "language":  # Its windows have no padding.
        paths["unpadded"] = folder / "unpadded.onnx"
        mod_mlir.convert(dense, paths["unpadded"], blocks="all", capacity=1, keys="routed")
    runners = {key: warm_up(in_mod_mlir(path, args.threads), batches[0]) for key, path in paths.items()}
    found = score(task, runners, batches)
    speed_up = min(each.seconds for key, each in found.items() if key != "fitted") / found["fitted"].seconds

    both = {"dense": runners["dense"], "ours": runners["fitted"], "theirs": in_onnxruntime(fitted, args.threads)}
    same = score(task, both, task.load_test(args.data, shared))
    cells = [task.name, f"{minutes:.1f}", str(result.steps), f"{budget['flops']}", f"{speed_up:.2f}"]
    cells += [found["dense"].show_quality(), found["fitted"].show_quality(), found["fitted"].show_divergence()]
    cells.append(f"{same['ours'].show_quality()}, {same['theirs'].show_quality()}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--flops", type=float, help="instead of each model's own budget")
    parser.add_argument("--minutes", type=float, help="instead of each model's own time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the fitted models there")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| Model | Minutes | Steps | `--flops` | Speed-up | Dense | Fitted | KL | Ours, ONNX Runtime |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    with open_folder(args.keep) as folder:
        for name in args.models:
            run(TASKS[name], args, folder)


if __name__ == "__main__":
    main()
