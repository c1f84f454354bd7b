"""Fits language models with --route=prompt, and scores and times them on text that the fit never saw."""

import argparse
import dataclasses
import functools
import itertools
import time
from pathlib import Path
from typing import Any

import torch

import mod_mlir
from measure.timing import time_in_turns
from mod_mlir._fit.data import Data
from mod_mlir._fit.options import Options
from mod_mlir._fit.prompt.figures import compare, follow
from mod_mlir._fit.prompt.windows import Lengths, Window, Windows
from mod_mlir._fit.sources import open_source
from mod_mlir._fit.teacher import Teacher, spell_pass
from models.folders import open_folder
from models.hub import fetch, fetch_with_cache
from runtimes.genai import GenerationLoop

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model, and its --flops.
FITS = {"gpt2": (GPT2, 0.45), "smollm2": (SMOLLM2, 0.55)}
PROMPT, NEW_TOKENS = 1000, 8


def draw(windows: Windows, length: int, count: int) -> list[Window]:
    """So many of text, and a third as many with strings."""
    return [windows.draw(length, copies) for copies in [False] * count + [True] * -(-count // 3)]


def start(model: mod_mlir.Model, ids: Any) -> None:
    model.reset()
    model.append(sequences=None, last=1, input_ids=ids)


def show_times(teacher: Teacher, paths: list[Path], ids: Any, args: argparse.Namespace) -> float:
    """Returns the speed-up in f32."""

    def show(title: str, runs: list[Any]) -> float:
        for run in runs:
            run()
        dense, fitted = time_in_turns(dict(enumerate(runs)), args.rounds).values()
        print(f"  {title}: {dense:.0f} and {fitted:.0f} ms, {dense / fitted:.2f}x", flush=True)
        return dense / fitted

    if teacher.has_cache:
        loops = [GenerationLoop(path, paths[0].parent, args.threads) for path in paths]
        for count in (1, NEW_TOKENS):
            show(f"{count} new in ONNX Runtime", [functools.partial(loop, ids, count) for loop in loops])
    for precision in ("int8", "f32"):
        models = [mod_mlir.compile(path, decode=True, precision=precision, threads=args.threads) for path in paths]
        speed_up = show(f"first token, {precision}", [functools.partial(start, each, ids) for each in models])
    return speed_up


def delete_blocks(teacher: Teacher, count: int, windows: list[Window]) -> mod_mlir.Model:
    """The run of `count` blocks whose loss hurts least, of a few that are spread over the model."""

    def build(first: int) -> mod_mlir.Model:
        passes = [spell_pass("mod-convert", blocks=range(first, first + count), keys="routed", select="none")]
        return teacher.compile(passes, "--decode")

    def measure(model: mod_mlir.Model) -> float:
        logits = (follow(model, window, teacher.objective.outputs[0], 64)[1] for window in windows)
        return sum(map(float, map(torch.nn.functional.cross_entropy, logits, (each.following for each in windows))))

    return min(map(build, range(2, teacher.blocks - count + 1, max(teacher.blocks // 7, 1))), key=measure)


def show_quality(teacher: Teacher, paths: list[Path], data: Data, speed_up: float, args: argparse.Namespace) -> None:
    lengths = Lengths(data.source.lengths[0])
    windows, output = Windows(teacher, data, lengths, 0), teacher.objective.outputs[0]

    short, long = draw(windows, lengths.short, 2 * args.prompts), draw(windows, lengths.longest, args.prompts)

    def show(title: str, models: list[mod_mlir.Model], drawn: list[Window]) -> None:
        found = compare(models[0], models[1], drawn, output, lengths.kept)
        cells = itertools.islice(found.describe().items(), 1, None)
        listed = "; ".join(f"{name.lower()} {text}" for name, text in cells)
        print(f"  {title}, {found.prompts} prompts of {found.tokens}: {listed}; KL {found.divergence:.3f}", flush=True)

    for precision in ("int8", "f32"):
        models = [mod_mlir.compile(path, decode=True, precision=precision, threads=args.threads) for path in paths]
        if precision == "f32":
            show(precision, models, short)
        show(precision, models, long)
    # The last block costs the first token next to nothing, and rounding down favours deleting.
    count = int((1 - 1 / speed_up) * (teacher.blocks - 1))
    fewer = delete_blocks(teacher, count, short[:3])
    show(f"without {count} blocks", [models[0], fewer], short[3:11] + short[-3:])


def run(name: str, args: argparse.Namespace, folder: Path) -> None:
    model, flops = FITS[name]
    paths = [fetch(model) if model == GPT2 else fetch_with_cache(model), folder / f"{name}.onnx"]
    given: dict[str, Any] = {"tokenizer": model, "route": "prompt", "flops": flops, "threads": args.threads}
    print(name, flush=True)
    if not paths[1].exists():
        began, text, report = time.monotonic(), args.data / "wikitext2_valid.txt", folder / f"{name}.html"
        result = mod_mlir.fit(*paths, data=text, minutes=args.minutes, report=report, **given)
        print(f"  {(time.monotonic() - began) / 60:.1f} minutes, {result.steps} steps, {result.flops:.3f} of the FLOPs")
        print(f"  skips {result.capacities}", *result.warnings, sep="\n  ", flush=True)
    teacher = Teacher(paths[0], folder, options := Options(data=args.data / "wikitext2_test.txt", **given))
    # GPT-2 has no positions for a longer window.
    options = dataclasses.replace(options, length=teacher.longest if model == GPT2 else PROMPT + 64)
    data = Data.shuffle(open_source(options.data, teacher, options), 0)
    speed_up = show_times(teacher, paths, data.source.collate([0])["input_ids"][:, :PROMPT].numpy(), args)
    if args.prompts:
        show_quality(teacher, paths, data, speed_up, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext2_{valid,test}.txt")
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--minutes", type=float, default=15, help="for each fit")
    parser.add_argument("--prompts", type=int, default=24, help="long ones to score on, and twice as many short ones")
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the fitted models there for the next run")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with open_folder(args.keep) as folder:
        for name in args.fits:
            run(name, args, folder)


if __name__ == "__main__":
    main()
