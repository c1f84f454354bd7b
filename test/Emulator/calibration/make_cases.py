#!/usr/bin/env python3
# mypy: disable-error-code="untyped-decorator, import-untyped, import-not-found"
"""Write the calibration cases. Needs Triton, and no GPU.

The PTX comes from Triton and the expected values from NumPy, so neither shares a misreading of the PTX manual with the
emulator. Triton itself cuts the specialised kernels into a producer, which loads by TMA, and two consumers. So the
rings, their parities, the named barriers and the registers of each warpgroup are another compiler's too.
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


@triton.jit
def specialised_matmul(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, c: tl.tensor_descriptor, ROWS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """A block takes every second tile, so its ring runs on from one to the next."""
    for row in tl.range(tl.program_id(0) * 64, ROWS, 128, warp_specialize=True):
        total = tl.zeros((64, 128), tl.float32)
        for depth in range(0, DEPTH, 64):
            total = tl.dot(a.load([row, depth]), b.load([depth, 0]), total)
        c.store([row, 0], total.to(tl.float16))


@triton.jit
def specialised_attention(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    y: tl.tensor_descriptor,
    KEYS: tl.constexpr,
) -> None:
    queries = q.load([tl.program_id(0) * 64, 0])
    largest, total = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    result = tl.zeros((64, 64), tl.float32)
    for key in tl.range(0, KEYS, 64, warp_specialize=True):
        scores = tl.dot(queries, k.load([key, 0]).T) * 0.125
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
        largest, total = larger, total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(tl.float16), v.load([key, 0]), result * decay[:, None])
    y.store([tl.program_id(0) * 64, 0], (result / total[:, None]).to(tl.float16))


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


def save_case(
    folder: Path, compiled: Any, grid: list[int], args: list[dict[str, Any]], buffers: Mapping[str, Buffer]
) -> None:
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    # Triton appends pointers to scratch memory that these kernels do not use.
    scratch = ptx.split(".entry")[1].split(")")[0].count(".param") - len(args)
    folder.mkdir(parents=True, exist_ok=True)
    launch = {
        "entry": metadata.name,
        "target": "sm_90a" if metadata.target.arch == 90 else "sm_80",
        "producer": f"triton {triton.__version__}",
        "grid": grid,
        "block": [32 * metadata.num_warps, 1, 1],
        "dynamic_shared_bytes": metadata.shared,
        "args": args + [{"kind": "null"}] * scratch,
        "buffers": {name: buffer.save(folder, name) for name, buffer in buffers.items()},
    }
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "launch.json").write_text(json.dumps(launch, indent=2) + "\n")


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
    save_case(folder, compiled, grid, [{"kind": "buffer", "buffer": name} for name in buffers], buffers)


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


def describe_matrix(name: str, shape: tuple[int, ...], layout: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Triton passes a descriptor as a tensor map, and then its shape and strides."""
    rows, columns = shape
    swizzle = [0, 32, 64, 128][layout["swizzle"]]
    tensor_map = {"kind": "tensor_map", "buffer": name, "dtype": "f16", "swizzle_bytes": swizzle}
    tensor_map |= {"global_dims": [columns, rows], "global_strides_bytes": [2 * columns]}
    tensor_map |= {"box_dims": list(layout["block_size"])[::-1], "element_strides": [1, 1]}
    sizes = [("i32", rows), ("i32", columns), ("i64", columns), ("i64", 1)]
    return [tensor_map, *({"kind": kind, "value": value} for kind, value in sizes)]


def write_specialised(
    folder: Path, kernel: Any, matrices: Mapping[str, tuple[Buffer, list[int]]], **constants: int
) -> None:
    """Each matrix comes with its box."""
    signature = {name: f"tensordesc<fp16{box}>" for name, (_, box) in matrices.items()}
    compiled = triton.compile(
        ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": 4, "num_stages": 3, "ptx_version": 86},
    )
    args = []
    for (name, (buffer, _)), layout in zip(matrices.items(), compiled.metadata.tensordesc_meta, strict=True):
        args += describe_matrix(name, buffer.values.shape, layout)
    save_case(folder, compiled, [2, 1, 1], args, {name: buffer for name, (buffer, _) in matrices.items()})


def write_specialised_matmul(folder: Path, rng: np.random.Generator) -> None:
    """Small integers, whose sums are exact. The last tile is ragged in its rows and in its depth."""
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in [(168, 296), (296, 128)])
    c = Buffer((a.astype(np.float32) @ b).astype(np.float16), atol=0)
    matrices = {"a": (Buffer(a), [64, 64]), "b": (Buffer(b), [64, 128]), "c": (c, [64, 128])}
    write_specialised(folder, specialised_matmul, matrices, ROWS=len(a), DEPTH=len(b))


def write_specialised_attention(folder: Path, rng: np.random.Generator) -> None:
    q, k, v = (rng.standard_normal((rows, 64)).astype(np.float16) for rows in (128, 448, 448))
    weights = np.exp(q.astype(np.float64) @ k.T / 8)
    y = Buffer((weights @ v / weights.sum(1, keepdims=True)).astype(np.float16), atol=1e-3)
    matrices = {"q": (Buffer(q), [64, 64]), "k": (Buffer(k), [64, 64]), "v": (Buffer(v), [64, 64]), "y": (y, [64, 64])}
    write_specialised(folder, specialised_attention, matrices, KEYS=len(k))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the calibration cases.")
    parser.add_argument("out", type=Path, help="folder that receives one subfolder per case")
    out = parser.parse_args().out
    rng = np.random.default_rng(16)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TRITON_CACHE_DIR": cache, "TRITON_DISABLE_LINE_INFO": "1"}
        write_matmul(out / "triton_sm80_matmul_f16", rng)
        write_arithmetic(out / "triton_sm80_arithmetic_f16", rng)
        write_matmul(out / "triton_sm90_matmul_f16_transposed", rng, sm=90, tile=128, flip=True)
        write_specialised_matmul(out / "triton_sm90_specialised_matmul", rng)
        write_specialised_attention(out / "triton_sm90_specialised_attention", rng)


if __name__ == "__main__":
    main()
