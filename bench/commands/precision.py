"""Scores and times pretrained models in each precision, beside ONNX Runtime on what its own tool quantises."""

import argparse
import logging
import tempfile
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_dynamic

from measure.quality import TASKS, Runner, in_mod_mlir, in_onnxruntime, score, warm_up
from models.hub import fetch

# How many samples are scored, and how many at a time.
SAMPLES = {"gpt2": (32, 4), "minilm": (2048, 32)}
PEER = "ONNX Runtime, int8"


def run(name: str, args: argparse.Namespace, folder: Path) -> None:
    task = TASKS[name]
    dense = fetch(task.model)
    quantize_dynamic(dense, quantized := folder / "quantized.onnx", per_channel=True)
    runners: dict[str, Runner] = {
        f"mod-mlir, {precision}": in_mod_mlir(dense, args.threads, precision) for precision in ("f32", "bf16", "int8")
    }
    runners["mod-mlir, ONNX Runtime's int8 file"] = in_mod_mlir(quantized, args.threads)
    if args.fitted and (fitted := args.fitted / f"{name}-both.onnx").exists():
        runners["mod-mlir, fitted, int8"] = in_mod_mlir(fitted, args.threads, "int8")
    runners |= {"ONNX Runtime, f32": in_onnxruntime(dense, args.threads), PEER: in_onnxruntime(quantized, args.threads)}
    batches = task.load_test(args.data, *SAMPLES[name])
    found = score(task, {key: warm_up(each, batches[0]) for key, each in runners.items()}, batches)
    for key, each in found.items():
        cells = [each.show_quality(), f"{each.seconds:.2f}", f"{found[PEER].seconds / each.seconds:.2f}"]
        print(f"| {task.name} | {key} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext2_test.txt")
    parser.add_argument("--models", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    parser.add_argument("--fitted", type=Path, metavar="FOLDER", help="what `fit --keep` has kept")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print("| Model | Runtime | Perplexity, or cosine | Seconds | Speed-up |\n|---|---|--:|--:|--:|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            run(name, args, Path(folder))


if __name__ == "__main__":
    main()
