#!/usr/bin/env python3
# mypy: disable-error-code="untyped-decorator, import-untyped, import-not-found"
"""Write the f16 calibration cases. Needs Triton, and no GPU.

The PTX comes from Triton and the expected values from NumPy, so neither shares
a misreading of the PTX manual with the emulator.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, FLIP: tl.constexpr
) -> None:
    """With FLIP, `a` is stored transposed, as K x N."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, 32):
        depth = start + tl.arange(0, 32)
        left = tl.load(a + (rows + depth[None, :] * N if FLIP else rows * K + depth[None, :]))
        right = tl.load(b + depth[:, None] * N + columns)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total)


@triton.jit
def arithmetic(x: tl.tensor, y: tl.tensor, rounded: tl.tensor, total: tl.tensor, product: tl.tensor) -> None:
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    left = tl.load(x + at).to(tl.float16)
    right = tl.load(y + at)
    tl.store(rounded + at, left)
    tl.store(total + at, left + right)
    tl.store(product + at, (left * right).to(tl.float32))


@dataclass(frozen=True)
class Buffer:
    """An input, or, if it has a tolerance, an expected result."""

    values: NDArray[Any]
    atol: float | None = None

    def save(self, folder: Path, name: str) -> dict[str, Any]:
        role = "input" if self.atol is None else "expected"
        np.save(folder / f"{name}.{role}.npy", self.values)
        record = {"dtype": f"f{self.bits}", "shape": self.values.shape, role: f"{name}.{role}.npy"}
        return record if self.atol is None else record | {"atol": self.atol, "rtol": 0.0}

    @property
    def bits(self) -> int:
        return 8 * self.values.itemsize


def write_case(
    folder: Path, kernel: Any, grid: list[int], buffers: Mapping[str, Buffer], sm: int = 80, **constants: int
) -> None:
    signature = {name: f"*fp{buffer.bits}" for name, buffer in buffers.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(buffers))}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": 4, "num_stages": 3, "ptx_version": 80},
    )
    ptx: str = compiled.asm["ptx"]
    # Triton appends pointers to scratch memory that these kernels do not use.
    scratch = ptx.split(".entry")[1].split(")")[0].count(".param") - len(buffers)
    folder.mkdir(parents=True, exist_ok=True)
    launch = {
        "entry": compiled.metadata.name,
        "target": "sm_90a" if sm == 90 else f"sm_{sm}",
        "producer": f"triton {triton.__version__}",
        "grid": grid,
        "block": [128, 1, 1],
        "dynamic_shared_bytes": compiled.metadata.shared,
        "args": [{"kind": "buffer", "buffer": name} for name in buffers] + [{"kind": "null"}] * scratch,
        "buffers": {name: buffer.save(folder, name) for name, buffer in buffers.items()},
    }
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "launch.json").write_text(json.dumps(launch, indent=2) + "\n")


def write_matmul(folder: Path, rng: np.random.Generator, sm: int = 80, tile: int = 64, flip: bool = False) -> None:
    m, n, k = 128, 128, 160
    a = rng.standard_normal((m, k)).astype(np.float16)
    b = rng.standard_normal((k, n)).astype(np.float16)
    c = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    buffers = {"a": Buffer(a.T.copy() if flip else a), "b": Buffer(b), "c": Buffer(c, atol=3e-4)}
    write_case(folder, matmul, [m // tile, n // tile, 1], buffers, sm, N=n, K=k, TILE=tile, FLIP=flip)


def write_arithmetic(folder: Path, rng: np.random.Generator) -> None:
    """Exact results, from below the subnormals to beyond the largest f16."""
    count = 4096
    # Two bits more than f16 holds, so that a quarter of the normals are ties.
    significands = rng.integers(4096, 8192, count) * rng.choice([-1, 1], count)
    x = np.ldexp(significands, rng.integers(-39, 5, count)).astype(np.float32)
    y = rng.standard_normal(count).astype(np.float16)
    with np.errstate(over="ignore"):
        rounded = x.astype(np.float16)
        buffers = {
            "x": Buffer(x),
            "y": Buffer(y),
            "rounded": Buffer(rounded, atol=0),
            "total": Buffer(rounded + y, atol=0),
            "product": Buffer((rounded * y).astype(np.float32), atol=0),
        }
    write_case(folder, arithmetic, [count // 512, 1, 1], buffers)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the f16 calibration cases.")
    parser.add_argument("out", type=Path, help="folder that receives one subfolder per case")
    out = parser.parse_args().out
    rng = np.random.default_rng(16)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TRITON_CACHE_DIR": cache, "TRITON_DISABLE_LINE_INFO": "1"}
        write_matmul(out / "triton_sm80_matmul_f16", rng)
        write_arithmetic(out / "triton_sm80_arithmetic_f16", rng)
        write_matmul(out / "triton_sm90_matmul_f16_transposed", rng, sm=90, tile=128, flip=True)


if __name__ == "__main__":
    main()
