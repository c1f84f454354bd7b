"""Scores and times pretrained models in each precision, beside the int8 of ONNX Runtime and of OpenVINO's NNCF."""

import argparse
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import mod_mlir
from measure.limits import restart_with_only_avx2
from measure.quality import BATCH, TASKS, Batch, Runner, as_runner, in_onnxruntime, in_openvino, score
from measure.timing import time_in_turns
from mod_mlir._tools import run_tool
from models.folders import open_folder
from models.hub import fetch
from runtimes.quantizers import quantize_for_onnxruntime, quantize_for_openvino

# How many samples are scored, and how many at a time.
SAMPLES = {"distilbert": (872, BATCH), "minilm": (872, BATCH), "gpt2": (32, 4)}
TIMED_BATCHES, TIMED_SINGLES = 7, 48


def get_inputs(batches: Sequence[Batch]) -> list[Batch]:
    return [{name: each for name, each in batch.items() if name != "labels"} for batch in batches]


def open_ours(dense: Path, folder: Path, args: argparse.Namespace) -> dict[str, Runner]:
    runners = {}
    for precision in args.precisions:
        run_tool(
            "mod-compile", dense, f"--cpu={args.cpu}", f"--precision={precision}", "-o", folder / f"{precision}.so"
        )
        runners[f"mod-mlir, {precision}"] = as_runner(mod_mlir.load(folder / f"{precision}.so", args.threads))
    return runners


def open_peers(name: str, folder: Path, args: argparse.Namespace) -> dict[str, Runner]:
    """NNCF calibrates on the test data, which can only favour it. It is not meant for language models."""
    task = TASKS[name]
    dense, is_encoder = fetch(task.model), task.kind != "language"
    files = {"ONNX Runtime, int8": quantize_for_onnxruntime(dense, folder, fuses=False)}
    if is_encoder:
        files["ONNX Runtime, fused int8"] = quantize_for_onnxruntime(dense, folder, fuses=True)
    runners = {key: in_onnxruntime(path, args.threads) for key, path in files.items()}
    if is_encoder:
        samples = [
            {key: each.numpy() for key, each in b.items()} for b in get_inputs(task.load_test(args.data, 128, 1))
        ]
        path = quantize_for_openvino(dense, folder, samples)
        for rest in ("f32", "bf16")[: 1 if args.cpu == "avx2" else 2]:
            runners[f"OpenVINO, int8 and {rest}"] = in_openvino(path, args.threads, rest)
    return runners


def time_runners(runners: dict[str, Runner], batches: Sequence[Batch], rounds: int) -> dict[str, float]:
    """Milliseconds a batch."""

    def run_all(runner: Runner) -> None:
        for batch in batches:
            runner(batch)

    times = time_in_turns({key: partial(run_all, each) for key, each in runners.items()}, rounds)
    return {key: total / len(batches) for key, total in times.items()}


def run(name: str, args: argparse.Namespace, folder: Path) -> None:
    task, (count, size) = TASKS[name], SAMPLES[name]
    folder.mkdir(exist_ok=True)
    peers = open_peers(name, folder, args)
    runners = open_ours(fetch(task.model), folder, args) | peers
    batches = task.load_test(args.data, count, size)
    outcomes = {} if args.quick else score(task, runners, batches)
    timed = batches[:1] if task.kind == "language" else batches[2 :: len(batches) // TIMED_BATCHES]
    cases = [timed] if task.kind == "language" else [timed, task.load_test(args.data, TIMED_SINGLES, 1)]
    times = [time_runners(runners, get_inputs(each), args.rounds) for each in cases]
    for key in runners:
        cells = [f"{ms[key]:.2f} | {min(map(ms.__getitem__, peers)) / ms[key]:.2f}" for ms in times]
        quality = outcomes[key].show_quality() if outcomes else ""
        print(f"| {task.name} | {key} | {quality} | {' | '.join(cells)} |", flush=True)
    print(f"| {task.name} | Our int8 weights: {(folder / 'int8.so.weights').stat().st_size / 1e6:.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_dev.tsv and wikitext2_test.txt")
    parser.add_argument("--models", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    parser.add_argument("--precisions", nargs="+", default=["f32", "bf16", "int8"], help="ours; it must include int8")
    parser.add_argument("--cpu", default="any", help="ours; avx2 limits the peers too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="only time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the peers' files there for the next run")
    args = parser.parse_args()
    if args.cpu == "avx2":
        restart_with_only_avx2()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print("| Model | Runtime | Accuracy, cosine or perplexity | Batch, ms | Speed-up | One sentence, ms | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with open_folder(args.keep) as folder:
        for name in args.models:
            run(name, args, folder / name)


if __name__ == "__main__":
    main()
