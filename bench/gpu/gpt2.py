"""Checks that routed pretrained GPT-2 gives the same logits in f32 on the emulator as on the CPU."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from figures import emulate
from numpy.typing import NDArray
from transformers import AutoTokenizer

import mod_mlir
from measure.agreement import TOLERANCE, find_error
from mod_mlir._tools import run_tool
from models.hub import fetch

NAME, TOKENS = "openai-community/gpt2", 64
ROUTINGS = {"the defaults": "--mod-convert", "preset=paper": "--mod-convert=preset=paper"}
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war."
)


def run_both(routing: str, feed: dict[str, NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The emulator's logits, and the CPU's."""
    with tempfile.TemporaryDirectory() as folder:
        routed, library = Path(folder, "routed.onnx"), Path(folder, "routed.so")
        run_tool("mod-opt", fetch(NAME), routing, "-o", routed)
        run_tool("mod-compile", routed, "--target=sm_80", "--precision=f32", "-o", library)
        emulate(library, feed)
        run_tool("mod-compile", routed, "--target=cpu", "-o", library)
        return np.load(Path(folder, "output.npy")), mod_mlir.load(library)(**feed)["output"]


def main() -> int:
    ids = np.array([AutoTokenizer.from_pretrained(NAME).encode(TEXT)[:TOKENS]])
    print("| Routing | Largest error, as a share of the largest logit | Same likeliest token |\n|---|--:|--:|")
    passed = True
    for label, routing in ROUTINGS.items():
        got, expected = run_both(routing, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        error = find_error(got, expected)
        print(f"| {label} | {error:.1e} | {np.sum(got.argmax(-1) == expected.argmax(-1))} of {ids.size} |", flush=True)
        passed &= error <= TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
