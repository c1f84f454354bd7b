"""Measures the bf16 kernels of one block without a GPU: statically, beside Triton's, and on the emulator."""

import argparse
import functools
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import sass
import triton_kernels
from numpy.typing import NDArray

from mod_mlir import describe
from mod_mlir._tools import find_tool, run_tool
from transformer import Config, make_inputs, write

Counters = Mapping[str, Any]
Constants = dict[str, int]

# With the tokens of a dense and a routed run. Emulating more of Llama's takes minutes.
MODELS = {
    "gpt2": (Config("gpt2", layers=1, heads=12, head_size=64, hidden=3072), 1024, 1024),
    "llama": (Config("llama", layers=1, heads=32, groups=8, head_size=128, hidden=14336), 256, 1024),
}
# The side and the step of each tiling in lib/Codegen/NVPTX/Product.cpp, and AttentionBackward.cpp's spans.
TILINGS = [(128, 32), (64, 64), (32, 64)]
BACKWARD_SPANS = {64: 64, 128: 32}
MATMUL_STAGES, ATTENTION_STAGES = 4, (2, 3)
OUTER_DEPTH = 1024
FORMS = ["dense", "routed", "trained"]


@functools.cache
def measure_triton(kernel: str, stages: int, **constants: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "triton.ptx")
        ptx.write_text(triton_kernels.compile_to_ptx(getattr(triton_kernels, kernel), stages, **constants))
        return sass.assemble(ptx)[kernel].instructions_per_mma or float("nan")


def find_products(kernels: str) -> dict[str, Constants]:
    """The sizes and strides of each matmul and sum of outer products, as Triton's takes them."""
    products = {}
    pattern = r"private @(matmul_\d+|outer_\d+).*? rows %\w+ \w+ %c(\d+)_\w+ \w+ %c(\d+)_\w+([^\n]*)"
    for name, first, second, attributes in re.findall(pattern, kernels, re.DOTALL):
        if name.startswith("outer"):
            sizes = (int(second), OUTER_DEPTH, 1, int(first), int(second), 1)
        else:
            columns, depth = int(first), int(second)
            sizes = (columns, depth, depth, 1, *((1, depth) if "transposed" in attributes else (columns, 1)))
        products[name] = dict(zip(("N", "K", "A_ROW", "A_DEPTH", "B_DEPTH", "B_COLUMN"), sizes, strict=True))
    return products


def find_peer(entry: str, config: Config, products: Mapping[str, Constants]) -> tuple[str, float]:
    """The shape and tiles of a product or an attention, and the instructions per MMA of Triton's with the same."""
    name, tiling = entry.split("_v")
    if name not in products:
        kind, sizes = name.rpartition("_")[0], {"D": config.head_size, "STRIDE": config.width, "TILE": 64}
        if kind == "attention_backward":
            sizes["SPAN"] = BACKWARD_SPANS[config.head_size]
        best = min(measure_triton(kind, stages, **sizes) for stages in ATTENTION_STAGES)
        return f"heads of {config.head_size}, tiles 64x{sizes.get('SPAN', 64)}", best
    sizes, (side, step) = products[name], TILINGS[int(tiling)]
    peer = measure_triton("matmul", MATMUL_STAGES, SIDE=side, STEP=step, **sizes)
    shape = f"{sizes['A_DEPTH']} by {sizes['N']}" if name.startswith("outer") else f"{sizes['K']} to {sizes['N']}"
    return f"{shape}{', transposed' if sizes['B_COLUMN'] > 1 else ''}, tiles {side}x{side}x{step}", peer


def emulate(library: Path, feed: Mapping[str, NDArray[Any]]) -> Mapping[str, Counters]:
    """Leaves the outputs beside `library`, and returns each kernel's counters."""
    folder = library.parent
    for name, array in feed.items():
        np.save(folder / f"{name}.npy", array)
    os.environ["LD_LIBRARY_PATH"] = str(Path(find_tool("mod-run")).parents[1] / "emulator")
    os.environ["MOD_EMULATOR_COUNTERS"] = str(folder / "counters.json")
    run_tool("mod-run", library, f"--inputs={folder}", f"--outputs={folder}")
    return dict(json.loads((folder / "counters.json").read_text())["kernels"])


def share_used(*kernels: Counters) -> float:
    def add(suffix: str) -> int:
        return sum(kernel[f"global_{way}_{suffix}"] for kernel in kernels for way in ("load", "store"))

    return add("bytes_used") / (32 * add("sectors"))


def report(model: Path, config: Config, feed: Mapping[str, NDArray[Any]]) -> None:
    def emit(stage: str) -> Path:
        output = model.with_suffix(f".{stage}")
        run_tool("mod-compile", model, "--target=sm_80", "--precision=bf16", f"--emit={stage}", "-o", output)
        return output

    products, assembled = find_products(emit("kernel").read_text()), sass.assemble(emit("ptx"))
    counters = emulate(emit("library"), feed)
    print("| Kernel | Shape | Registers | Spilled bytes | Per MMA | Triton's | Ratio | Bank conflicts | Bytes used |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for entry, kernel in sorted(assembled.items(), key=lambda item: list(map(int, re.findall(r"\d+", item[0])))):
        shape, loop, run = "", "| |", "|"
        if ours := kernel.instructions_per_mma:
            shape, peer = find_peer(entry, config, products)
            loop = f"{ours:.2f} | {peer:.2f} | {ours / peer:.2f}"
        if entry in counters:
            run = f"{counters[entry]['bank_conflicts']} | {share_used(counters[entry]):.1%}"
        print(f"| {entry} | {shape} | {kernel.registers} | {kernel.spilled_bytes} | {loop} | {run} |")
    print(f"\nAll kernels together use {share_used(*counters.values()):.1%} of the global bytes that they request.\n")


def prepare(form: str, dense: Path, config: Config, tokens: int) -> tuple[Path, Mapping[str, NDArray[Any]]]:
    """A model and its inputs. The trained form is the routed one, forward and backward, with every gradient."""
    feed: dict[str, NDArray[Any]] = dict(make_inputs([tokens]))
    if form == "dense":
        return dense, feed
    routed, trained = dense.with_name("routed.onnx"), dense.with_name("trained.mlir")
    run_tool("mod-opt", dense, "--mod-convert=preset=paper blocks=0", "-o", routed)
    if form == "routed":
        return routed, feed
    run_tool("mod-opt", routed, "--mod-grad=wrt=* train", "-o", trained)
    names = {each["name"] for each in describe(routed)["parameters"]}
    feed |= {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(routed).graph.initializer if w.name in names}
    return trained, feed | {"output.grad": np.random.default_rng(0).standard_normal((1, tokens, config.width), "f4")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    args = parser.parse_args()
    for name in args.models:
        config, dense_tokens, routed_tokens = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"MOD_PTXAS": "", "TRITON_CACHE_DIR": folder, "TRITON_DEFAULT_FP_FUSION": "1"}
            dense = write(config, Path(folder, "dense.onnx"))
            for form in args.forms:
                tokens = dense_tokens if form == "dense" else routed_tokens
                model, feed = prepare(form, dense, config, tokens)
                print(f"## {name}, {form}, {tokens} tokens\n")
                report(model, config, feed)


if __name__ == "__main__":
    main()
