"""Converts, compiles and runs random models of GPT-2 small's size and of ten times that."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from measure.agreement import TOLERANCE, find_error
from measure.timing import time_tool
from runtimes.sessions import open_in_onnxruntime
from transformer import Config, make_inputs, write

CONFIGS = (
    Config(layers=12, heads=12, head_size=64, hidden=3072, vocabulary=50257),
    Config(layers=38, heads=25, head_size=64, hidden=6400, vocabulary=50257),
)


def run(config: Config, folder: Path) -> list[str]:
    dense, routed, feed = write(config, folder / "dense.onnx"), folder / "routed.onnx", make_inputs([128])
    size = sum(each.stat().st_size for each in folder.iterdir())
    for name, array in feed.items():
        np.save(folder / f"{name}.npy", array)
    cells = [
        f"{size / 1e6:.0f} MB",
        time_tool("mod-opt", dense, "--mod-convert=preset=paper", "-o", routed),
        time_tool("mod-compile", routed, "--cpu=native", "-o", folder / "routed.so"),
        time_tool("mod-run", folder / "routed.so", f"--inputs={folder}", f"--outputs={folder}"),
    ]
    (expected,) = open_in_onnxruntime(routed).run(None, feed)
    if not (error := find_error(np.load(folder / "output.npy"), expected)) < TOLERANCE:
        raise SystemExit(f"error: the result is {error:.2g} from ONNX Runtime's")
    return [*cells, f"{error:.0e}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| File | Convert | Compile | Load and run | Error |\n|--:|--:|--:|--:|--:|")
    for config in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(run(config, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
