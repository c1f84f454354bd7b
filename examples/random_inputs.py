"""Writes random inputs for an ONNX model, as the NAME.npy files that mod-run reads."""

import argparse
from pathlib import Path

import numpy as np
import onnx


def choose_size(dim: onnx.TensorShapeProto.Dimension, axis: int, length: int) -> int:
    """One sequence of `length`, and an empty cache."""
    if dim.dim_value > 0:
        return dim.dim_value
    if "past" in dim.dim_param and "+" not in dim.dim_param:
        return 0
    return 1 if axis == 0 else length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    graph, random = onnx.load(args.model, load_external_data=False).graph, np.random.default_rng(0)
    args.folder.mkdir(parents=True, exist_ok=True)
    for port in graph.input:
        tensor = port.type.tensor_type
        shape = [choose_size(dim, axis, args.length) for axis, dim in enumerate(tensor.shape.dim)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        # Of integers, only ones suit masks, token types and positions alike.
        if "input_ids" in port.name:
            values = random.integers(0, 100, shape).astype(dtype)
        else:
            values = (np.ones(shape) if dtype.kind in "iub" else random.standard_normal(shape)).astype(dtype)
        np.save(args.folder / f"{port.name.replace('/', '_')}.npy", values)


if __name__ == "__main__":
    main()
