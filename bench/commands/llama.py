"""Times a prompt and the steps of pretrained SmolLM2-135M in 8 and 4 bits, beside llama.cpp."""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import mod_mlir
from measure.timing import time_in_turns
from mod_mlir._tools import run_tool
from models.folders import open_folder
from models.hub import fetch_with_cache
from runtimes import llamacpp
from runtimes.quantizers import quantize_in_blocks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {8: "Q8_0", 4: "Q4_0"}
PROMPT, CONTEXT, STEPS = 512, 128, 32


class InModMlir:
    def __init__(self, source: Path, library: Path, args: argparse.Namespace, *flags: str) -> None:
        run_tool("mod-compile", source, "--decode", f"--cpu={args.cpu}", *flags, "-o", library)
        self._model = mod_mlir.load(library, args.threads)

    def rewind(self, length: int) -> None:
        if length:
            self._model.rewind(length)
        else:
            self._model.reset()

    def append(self, tokens: list[int]) -> Any:
        return self._model.append(sequences=None, last=1, input_ids=np.array([tokens]))["logits"][0, 0]


class Feeding:
    """Feeds `parts` after the runtime's first `length` tokens."""

    def __init__(self, runtime: Any, length: int, parts: list[list[int]]) -> None:
        self._runtime, self._length, self._parts = runtime, length, parts

    def rewind(self) -> None:
        self._runtime.rewind(self._length)

    def __call__(self) -> None:
        for part in self._parts:
            self._runtime.append(part)


def find_perplexity(runtime: Any, tokens: list[int]) -> float:
    """Of the tokens that follow the context, in steps."""
    runtime.rewind(0)
    logits, losses = runtime.append(tokens[:CONTEXT]), []
    for token in tokens[CONTEXT:]:
        losses.append(np.logaddexp.reduce(logits.astype("f8")) - logits[token])
        logits = runtime.append([token])
    return float(np.exp(np.mean(losses)))


def run(args: argparse.Namespace, folder: Path) -> None:
    bindings, dense = llamacpp.load(is_native=args.cpu != "avx2"), fetch_with_cache(MODEL)
    text = (args.data / "wikitext2_test.txt").read_text()[:8000]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"][:PROMPT]
    steps = [[token] for token in tokens[CONTEXT : CONTEXT + STEPS]]
    for bits in args.bits:
        source = dense if bits == 8 else quantize_in_blocks(dense, folder / "4-bit.onnx", bits)
        path = llamacpp.quantize(bindings, MODEL, KINDS[bits])
        runtimes: list[Any] = [InModMlir(source, folder / f"{bits}-{args.cpu}.so", args, "--precision=int8")]
        runtimes += [llamacpp.InLlamaCpp(bindings, path, args.threads, has_flash=each) for each in (False, True)]
        cells = [", ".join(f"{find_perplexity(each, tokens[: 2 * CONTEXT]):.1f}" for each in runtimes[:2])]
        for length, parts in ((0, [tokens]), (CONTEXT, steps)):
            runs = {i: Feeding(each, length, parts) for i, each in enumerate(runtimes)}
            ours, *theirs = (ms / len(parts) for ms in time_in_turns(runs, args.rounds).values())
            cells += [f"{ours:.2f}, {min(theirs):.2f}", f"{min(theirs) / ours:.2f}"]
        print(f"| {bits} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext2_test.txt")
    parser.add_argument("--cpu", default="any", help="ours; avx2 limits llama.cpp too")
    parser.add_argument("--bits", nargs="+", type=int, choices=KINDS, default=list(KINDS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the 4-bit model there for the next run")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("Pairs are ours and llama.cpp's.\n")
    print("| Bits | Perplexity | Prompt, ms | Speed-up | Step, ms | Speed-up |\n|--:|--:|--:|--:|--:|--:|")
    with open_folder(args.keep) as folder:
        run(args, folder)


if __name__ == "__main__":
    main()
