"""Times decoding steps of GPT-2 small's and SmolLM2-135M's shapes, beside ONNX Runtime, OpenVINO and torch.compile."""

import argparse
import contextlib
import dataclasses
import logging
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

import mod_mlir
from measure.gauges import gauge_bandwidth
from measure.timing import time_fastest_settings, time_in_turns
from mod_mlir._tools import run_tool
from models.folders import open_folder
from models.random_decoders import Decoder
from models.shapes import SHAPES, Shape
from runtimes import decoding
from runtimes.decoding import InModMlir
from runtimes.quantizers import WEIGHTS_PER_SCALE, quantize_in_blocks
from runtimes.sessions import open_in_onnxruntime, open_in_openvino

DECODERS = {"gpt2": SHAPES["GPT-2"], "smollm2": SHAPES["SmolLM2"]}
ROUTING = "blocks=odd select=threshold keys=routed router=normed gate=one keep-first=1"
# An eighth of normal scores are above this.
THRESHOLD = 1.15
# The bytes of a weight, with its share of a scale; and how far logits may be from f32's, over their norm.
PRECISIONS = {"f32": (4, 2e-4), "int8": (1, 0.05), "4-bit": (0.5 + 4 / WEIGHTS_PER_SCALE, 0.2)}
RUNTIMES = OURS, ORT, OPENVINO, TORCH = "mod-mlir", "ONNX Runtime", "OpenVINO", "torch.compile"
# Takes the tokens, and how many of them are the prompt.
Starter = Callable[[Any, int], Any]


def quantize(dense: Path, form: str) -> Path:
    """By ONNX Runtime's tools. `form` is `dynamic`, or MatMulNBits's bits."""
    from onnxruntime.quantization import quantize_dynamic

    path = dense.with_stem(f"{dense.stem}-{form}")
    if form != "dynamic":
        return quantize_in_blocks(dense, path, int(form))
    if not path.exists():
        quantize_dynamic(dense, path, ["MatMul"], per_channel=True, extra_options={"DefaultTensorType": 1})
    return path


def build(path: Path, threads: int, *flags: str) -> mod_mlir.Model:
    library = path.with_name("".join([path.stem, *flags, ".so"]))
    run_tool("mod-compile", path, "--decode", *flags, "-o", library)
    return mod_mlir.load(library, threads)


def build_routed(dense: Path, shape: Shape, threads: int) -> mod_mlir.Model:
    if not (routed := dense.with_stem(f"{dense.stem}-routed")).exists():
        biases = {f"mod.router.{block}.bias": np.array([-THRESHOLD], "f4") for block in range(1, shape.layers, 2)}
        save_file(biases, dense.with_name("biases.safetensors"))
        passes = "--mod-drop-cache", f"--mod-convert={ROUTING}", "--mod-load-weights=file=biases.safetensors"
        run_tool("mod-opt", dense.name, *passes, "-o", routed.name, cwd=dense.parent)
    return build(routed, threads)


def prepare_openvino(dense: Path, shape: Shape, precision: str, threads: int) -> Any:
    import openvino

    if not (path := dense.with_name(f"{dense.stem}-{precision}.xml")).exists():
        model = decoding.convert_to_openvino(dense, shape)
        with contextlib.redirect_stdout(sys.stderr):
            model = model if precision == "f32" else decoding.compress_in_openvino(model, precision)
        openvino.save_model(model, path, compress_to_fp16=False)
    # By default it rounds the cache to bytes.
    return open_in_openvino(path, threads, **({"KV_CACHE_PRECISION": "f32"} if precision == "f32" else {}))


def prepare(dense: Path, shape: Shape, precision: str, args: argparse.Namespace) -> dict[str, list[Starter]]:
    own, flags = quantize(dense, "4") if precision == "4-bit" else dense, ["--precision=int8"] * (precision != "f32")
    found: dict[str, list[Starter]] = {OURS: [partial(InModMlir, build(own, args.threads, *flags), shape)]}
    if ORT in args.peers:
        files = [quantize(dense, form) for form in ("dynamic", "8")] if precision == "int8" else [own]
        found[ORT] = [partial(decoding.InOnnxRuntime, open_in_onnxruntime(each, args.threads), shape) for each in files]
    if OPENVINO in args.peers:
        request = prepare_openvino(dense, shape, precision, args.threads)
        found[OPENVINO] = [partial(decoding.InOpenVino, request)]
    if TORCH in args.peers and precision == "f32":
        found[TORCH] = [partial(decoding.InTorch, decoding.FixedCacheDecoder(dense, shape), shape)]
    return found


def describe_profile(run: InModMlir) -> list[str]:
    rows: dict[str, list[mod_mlir.Launch]] = defaultdict(list)
    run.rewind()
    for feed in run.steps:
        for launch in run.model.profile_append(sequences=None, **feed):
            rows[launch.kernel].append(launch)
    times = {kernel: 1e3 * sum(each.seconds for each in rows[kernel]) / len(run.steps) for kernel in rows}
    lines = [f"| Kernel, at batch {run.batch} | First node | Launches | ms per step |", "|---|---|--:|--:|"]
    for kernel in sorted(rows, key=lambda kernel: -times[kernel]):
        lines.append(
            f"| {kernel} | {rows[kernel][0].node} | {len(rows[kernel]) // len(run.steps)} | {times[kernel]:.3f} |"
        )
    return lines


def draw_tokens(shape: Shape, batch: int, length: int) -> Any:
    return np.random.default_rng(0).integers(shape.vocabulary, size=(batch, length))


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")


def compare_peers(name: str, dense: Path, shape: Shape, args: argparse.Namespace) -> None:
    expected: dict[tuple[int, int], Any] = {}
    for precision in args.precisions:
        starters, (weight_bytes, tolerance) = prepare(dense, shape, precision, args), PRECISIONS[precision]
        for batch, prompt in args.cases:
            ids = draw_tokens(shape, batch, prompt + args.steps)
            settings = {runtime: [start(ids, prompt) for start in each] for runtime, each in starters.items()}
            for runtime, runs in settings.items():
                for run in runs:
                    getattr(run, "rewind", lambda: None)()
                    wanted = expected.setdefault((batch, prompt), (got := run()).copy())
                    if not (error := np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) < tolerance:
                        raise SystemExit(f"error: {runtime} is off by {error:.2g} on {name} in {precision}")
            totals = time_fastest_settings(settings, args.rounds, bandwidth := gauge_bandwidth(args.threads))
            times = {runtime: ms / args.steps for runtime, ms in totals.items()}
            (ours, *theirs), (read, _) = (
                times.values(),
                settings[OURS][0].count_bytes(weight_bytes, 4 if precision == "f32" else 2),
            )
            cells = [
                name,
                precision,
                f"{batch} x {prompt}",
                *(f"{times[r]:.2f}" if r in times else "" for r in RUNTIMES),
            ]
            cells += [f"{min(theirs) / ours:.2f}" if theirs else "", f"{bandwidth.median:.0f}"]
            cells += [f"{read / ours / 1e6 / bandwidth.median:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
            if args.profile:
                print("", *describe_profile(settings[OURS][0]), "", sep="\n")


def compare_routing(name: str, dense: Path, shape: Shape, args: argparse.Namespace) -> None:
    models = build(dense, args.threads), build_routed(dense, shape, args.threads)
    for batch, prompt in args.cases:
        runs = [InModMlir(model, shape, draw_tokens(shape, batch, prompt + args.steps), prompt) for model in models]
        before, after = time_in_turns(dict(enumerate(runs)), args.rounds).values()
        (read, filled), (routed_read, routed_filled) = (run.count_bytes() for run in runs)
        gain, allowed = before / after, read / routed_read
        taken = 1 - (filled - routed_filled) / (filled * (shape.layers // 2) / shape.layers)
        caches = " | ".join(f"{n / 1e6:.1f}" for n in (models[1].cache_bytes, routed_filled, models[0].cache_bytes))
        speed = f"{after / args.steps:.1f} | {gain:.2f} | {allowed:.2f} | {gain / allowed:.0%}"
        print(f"| {name} | {batch} x {prompt} | {taken:.0%} | {speed} | {caches} |", flush=True)
        if args.profile:
            print("", *describe_profile(runs[1]), "", sep="\n")


def run(args: argparse.Namespace, folder: Path) -> None:
    if args.routed:
        columns = "Taken", "ms", "Speed-up", "Bytes allow", "Share of that", "Cache, MB", "Filled", "If dense"
        print_header("Shape", "Prompt", *columns)
    else:
        print_header("Shape", "Weights", "Prompt", *RUNTIMES, "Speed-up", "Bandwidth, GB/s", "Our share")
    for name in args.shapes:
        shape = dataclasses.replace(DECODERS[name], layers=args.layers or DECODERS[name].layers)
        if not (dense := folder / f"{name}-{shape.layers}.onnx").exists():
            Decoder(shape).write(dense)
        (compare_routing if args.routed else compare_peers)(name, dense, shape, args)


def parse_case(text: str) -> tuple[int, int]:
    batch, prompt = map(int, text.split("x"))
    return batch, prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=DECODERS, default=list(DECODERS))
    parser.add_argument("--layers", type=int, help="instead of the shape's number")
    parser.add_argument("--cases", nargs="+", type=parse_case, default=[(1, 128), (8, 128)], metavar="BATCHxPROMPT")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--peers", nargs="*", choices=RUNTIMES[1:], default=RUNTIMES[1:])
    parser.add_argument("--routed", action="store_true", help="compare with our routed model instead, in f32")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="time each kernel")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models there for the next run")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    logging.disable(logging.WARNING)
    with open_folder(args.keep) as folder:
        run(args, folder)


if __name__ == "__main__":
    main()
