"""Checks pretrained models against ONNX Runtime, dense and routed, and times converting and compiling them."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import mod_mlir
from measure.agreement import TOLERANCE, Feed, find_model_error
from measure.timing import time_tool
from models.hub import MODELS, fetch
from runtimes.sessions import open_in_onnxruntime

LONGEST = {"openai-community/gpt2": 1024}


def make_feeds(name: str, inputs: list[Any]) -> list[Feed]:
    random = np.random.default_rng(0)
    if inputs[0].name == "pixel_values":
        return [{"pixel_values": random.standard_normal((batch, *inputs[0].shape[1:]), "f4")} for batch in (1, 3)]
    feeds = []
    for batch, length in [(1, 1), (2, 7), (2, 129), (1, LONGEST.get(name, 512))]:
        mask = np.arange(length) < length - length // 3 * np.arange(batch)[:, None]
        arrays = {"input_ids": random.integers(1000, 20000, mask.shape), "attention_mask": mask.astype(np.int64)}
        feeds.append({port.name: arrays.get(port.name, np.zeros(mask.shape, np.int64)) for port in inputs})
    return feeds


def find_largest_error(name: str, path: Path, library: Path) -> float:
    session, model = open_in_onnxruntime(path), mod_mlir.load(library)
    return float(np.max([find_model_error(model, session, feed) for feed in make_feeds(name, session.get_inputs())]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS)[:4], help=", ".join(MODELS))
    paths = {name: fetch(name) for name in parser.parse_args().models}
    print("| Model | File | Convert | Compile | Error, dense | Error, routed |\n|---|--:|--:|--:|--:|--:|")
    passed = True
    for name, dense in paths.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            converting = time_tool("mod-opt", dense, "--mod-convert=preset=paper", "-o", folder / "routed.onnx")
            compiling = time_tool("mod-compile", folder / "routed.onnx", "-o", folder / "routed.so")
            time_tool("mod-compile", dense, "-o", folder / "dense.so")
            errors = [
                find_largest_error(name, dense, folder / "dense.so"),
                find_largest_error(name, folder / "routed.onnx", folder / "routed.so"),
            ]
        size = f"{dense.stat().st_size / 1e6:.0f} MB"
        print(f"| {name} | {size} | {converting} | {compiling} | {errors[0]:.0e} | {errors[1]:.0e} |", flush=True)
        passed &= all(error <= TOLERANCE for error in errors)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
