"""Writes random inputs for an ONNX model, as the NAME.npy files that mod-run reads."""

import argparse
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import mod_mlir

TYPES = {"i1": "?", "ui8": "u1", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
TYPES |= {"f16": "f2", "f32": "f4", "f64": "f8", "bf16": np.dtype(ml_dtypes.bfloat16).name}


def choose_shape(port: dict[str, Any], length: int) -> list[int]:
    """One sequence of `length` with an empty cache, one usual image, or one second of sound."""
    if port["role"] == "features":
        length = {2: 16000, 4: 224}.get(len(port["shape"]), length)
    elif port["role"] == "cache":
        length = 0
    return [size if isinstance(size, int) else length if axis else 1 for axis, size in enumerate(port["shape"])]


def make_values(role: str, shape: list[int], random: np.random.Generator) -> NDArray[Any]:
    if role == "tokens":
        return random.integers(0, 100, shape)
    if role == "features":
        return random.standard_normal(shape)
    if role == "positions" and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if role == "controls":
        return np.broadcast_to([1, 0], shape)
    return np.full(shape, role in ("mask", "other"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    args.folder.mkdir(parents=True, exist_ok=True)
    for port in mod_mlir.describe(args.model)["inputs"]:
        values = make_values(port["role"], choose_shape(port, args.length), random)
        np.save(args.folder / f"{port['name'].replace('/', '_')}.npy", values.astype(TYPES[port["type"]], order="C"))


if __name__ == "__main__":
    main()
