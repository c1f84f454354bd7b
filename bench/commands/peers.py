"""Times four models' blocks under preset=paper, beside ONNX Runtime, OpenVINO, torch.compile and IREE."""

import argparse
import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from measure.gauges import gauge_peak
from measure.timing import time_fastest_settings
from models.folders import open_folder
from models.shapes import SHAPES
from models.torch_blocks import Blocks
from runtimes.blocks import RUNTIMES, Case

# A shape, its sequences' lengths, and how many of its blocks if not all.
ROWS: dict[str, tuple[str, list[int], int | None]] = {
    "gpt2-128": ("GPT-2", [128], None),
    "gpt2-1024": ("GPT-2", [1024], None),
    "smollm2-128": ("SmolLM2", [128], None),
    "smollm2-1024": ("SmolLM2", [1024], None),
    "smollm2-8192": ("SmolLM2", [8192], 2),
    "bert": ("BERT", list(range(128, 64, -8)), None),
    "vit": ("ViT", [197], None),
}
# Of the median token's error: a near-tie between two scores may send a few tokens another way.
TOLERANCES = {"f32": 1e-4, "bf16": 0.1}
PACKAGES = ("onnxruntime", "openvino", "torch", "iree-base-compiler")


def check(name: str, got: Any, expected: Any, tolerance: float) -> None:
    error = np.median(np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    if not error < tolerance:
        raise SystemExit(f"error: {name} differs from eager PyTorch by {error:.2g}")


def run_row(row: str, args: argparse.Namespace, parent: Path) -> None:
    title, lengths, layers = ROWS[row]
    shape = dataclasses.replace(SHAPES[title], layers=args.layers or layers or SHAPES[title].layers)
    model, real = Blocks(shape).eval(), np.arange(max(lengths)) < np.array(lengths)[:, None]
    inputs = {"x": torch.randn(*real.shape, shape.width)} | ({} if real.all() else {"mask": torch.tensor(real).long()})
    (folder := parent / f"{row}-{shape.layers}").mkdir(parents=True, exist_ok=True)
    case, expected = Case(model, inputs, folder, args.threads), model(*inputs.values()).numpy()[real]
    for precision in args.precisions:
        settings = {name: runs for name in args.runtimes if (runs := RUNTIMES[name](case, precision))}
        for name, runs in settings.items():
            for run in runs:
                check(f"{name}, on {row} in {precision},", run()[real], expected, TOLERANCES[precision])
        times = time_fastest_settings(settings, args.rounds, peak := gauge_peak(args.threads, precision))
        ours, *theirs = times.values()
        cells = [f"{title}, {len(lengths)} x {max(lengths)}", precision]
        cells += [f"{times[name]:.0f}" if name in times else "" for name in args.runtimes]
        cells += [
            f"{min(theirs) / ours:.2f}" if theirs else "",
            f"{peak.median:.0f}",
            f"{shape.count_flops(lengths) / peak.median / ours / 1e6:.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    ours, *peers = RUNTIMES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--layers", type=int, help="instead of the shape's number")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models there for the next run")
    args = parser.parse_args()
    args.runtimes = [ours, *args.peers]
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES), end="\n\n")
    print(f"| Model | Precision | {' | '.join(args.runtimes)} | Speed-up | Peak, GFLOP/s | Our share |")
    print("|---|---" + "|--:" * (len(args.runtimes) + 3) + "|")
    for row in args.rows:
        with open_folder(args.keep) as folder:
            run_row(row, args, folder)


if __name__ == "__main__":
    main()
