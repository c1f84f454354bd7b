"""Scores pretrained models after a bare --mod-convert, and after changing one option at a time, with no training."""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from measure.quality import TASKS, in_mod_mlir, score
from mod_mlir._tools import run_tool
from models.hub import fetch

CHANGES = ["", "gate=sigmoid", "gate=raw", "keys=routed", "keep-first=0", "router=linear", "blocks=even"]
SAMPLES = {"distilbert": (128, 32), "minilm": (128, 32), "gpt2": (2, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_dev.tsv and wikitext2_test.txt")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    rows: dict[str, list[str]] = {change: [] for change in CHANGES}
    for name, samples in SAMPLES.items():
        task = TASKS[name]
        runners, shares = {"dense": in_mod_mlir(fetch(task.model), args.threads)}, {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "routed.mlir")
            for change in CHANGES:
                passes = f"--mod-convert={change}", "--mod-report=format=json sequence=64"
                report = json.loads(run_tool("mod-opt", fetch(task.model), *passes, "-o", path))
                runners[change], shares[change] = in_mod_mlir(path, args.threads), 1 / report["total"]["flop_ratio"]
        found = score(task, runners, task.load_test(args.data, *samples))
        for change, cells in rows.items():
            cells.append(
                f"{found[change].show_divergence() or format(1 - found[change].quality, '.4f')} at {shares[change]:.2f}"
            )
    print(f"| Change | {' | '.join(SAMPLES)} |\n|---|--:|--:|--:|")
    for change, cells in rows.items():
        print(f"| {f'`{change}`' if change else 'None'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
