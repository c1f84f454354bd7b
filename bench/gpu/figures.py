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
import sass
import triton_kernels
from numpy.typing import NDArray

from mod_mlir._tools import find_tool, run_tool
from transformer import Config, make_inputs, write

Counters = Mapping[str, Any]

# With the tokens of the dense and the routed run. Emulating more of Llama's takes minutes.
MODELS = {
    "gpt2": (Config("gpt2", layers=1, heads=12, head_size=64, hidden=3072), 1024, 1024),
    "llama": (Config("llama", layers=1, heads=32, groups=8, head_size=128, hidden=14336), 256, 1024),
}
# The side and the step of each tiling in lib/Codegen/NVPTX/MatMul.cpp.
TILINGS = [(128, 32), (64, 64), (32, 64)]
MATMUL_STAGES, ATTENTION_STAGES = 4, (2, 3)


@functools.cache
def measure_triton(kernel: str, stages: int, **constants: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "triton.ptx")
        ptx.write_text(triton_kernels.compile_to_ptx(getattr(triton_kernels, kernel), stages, **constants))
        return sass.assemble(ptx)[kernel].instructions_per_mma or float("nan")


def find_products(kernels: str) -> dict[str, tuple[int, int]]:
    """The columns and the depth of each matmul."""
    found = re.findall(r"private @(matmul_\d+).*?kernel\.matmul\[[^\]]*%c(\d+)_\w+, %c(\d+)_\w+\]", kernels, re.DOTALL)
    return {name: (int(columns), int(depth)) for name, columns, depth in found}


def find_peer(entry: str, config: Config, products: Mapping[str, tuple[int, int]]) -> tuple[str, float]:
    """The shape and tiles of a matmul or an attention, and the instructions per MMA of Triton's with the same."""
    name, tiling = entry.split("_v")
    if name not in products:
        sizes = {"D": config.head_size, "STRIDE": config.width, "TILE": 64}
        best = min(measure_triton("attention", stages, **sizes) for stages in ATTENTION_STAGES)
        return f"heads of {config.head_size}, tiles 64x64", best
    (columns, depth), (side, step) = products[name], TILINGS[int(tiling)]
    peer = measure_triton("matmul", MATMUL_STAGES, N=columns, K=depth, SIDE=side, STEP=step)
    return f"{depth} to {columns}, tiles {side}x{side}x{step}", peer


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


def report(model: Path, config: Config, tokens: int) -> None:
    def emit(stage: str) -> Path:
        output = model.with_suffix(f".{stage}")
        run_tool("mod-compile", model, "--target=sm_80", "--precision=bf16", f"--emit={stage}", "-o", output)
        return output

    products, assembled = find_products(emit("kernel").read_text()), sass.assemble(emit("ptx"))
    counters = emulate(emit("library"), make_inputs([tokens]))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--forms", nargs="+", choices=["dense", "routed"], default=["dense", "routed"])
    args = parser.parse_args()
    for name in args.models:
        config, dense_tokens, routed_tokens = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"MOD_PTXAS": "", "TRITON_CACHE_DIR": folder, "TRITON_DEFAULT_FP_FUSION": "1"}
            dense, routed = write(config, Path(folder, "dense.onnx")), Path(folder, "routed.onnx")
            for form in args.forms:
                if form == "routed":
                    run_tool("mod-opt", dense, "--mod-convert=preset=paper blocks=0", "-o", routed)
                model, tokens = (routed, routed_tokens) if form == "routed" else (dense, dense_tokens)
                print(f"## {name}, {form}, {tokens} tokens\n")
                report(model, config, tokens)


if __name__ == "__main__":
    main()
