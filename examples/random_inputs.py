"""Writes random inputs for an ONNX model, as the NAME.npy files that mod-run reads."""

import argparse
from pathlib import Path

import numpy as np
import onnx


def choose_shape(tensor: onnx.TypeProto.Tensor, length: int) -> list[int]:
    """One sequence of `length` with an empty cache, one usual image, or one second of sound."""
    dims = tensor.shape.dim
    if tensor.elem_type != onnx.TensorProto.INT64:
        length = {2: 16000, 4: 224}.get(len(dims), length)

    def choose(axis: int, name: str) -> int:
        return 1 if axis == 0 else 0 if "past" in name and "+" not in name else length

    return [dim.dim_value or choose(axis, dim.dim_param) for axis, dim in enumerate(dims)]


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
        shape = choose_shape(tensor, args.length)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        # Of integers, only ones suit masks, token types and positions alike.
        if "input_ids" in port.name:
            values = random.integers(0, 100, shape).astype(dtype)
        else:
            values = (np.ones(shape) if dtype.kind in "iub" else random.standard_normal(shape)).astype(dtype)
        np.save(args.folder / f"{port.name.replace('/', '_')}.npy", values)


if __name__ == "__main__":
    main()
