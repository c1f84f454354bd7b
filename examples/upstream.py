"""Runs a model through `mod-opt --mod-to-linalg` and upstream tools alone, on the NAME.npy files that mod-run reads."""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
# An input or an output, as --mod-describe gives it.
Port = dict[str, Any]

PATH = os.pathsep.join(
    [
        f"{Path(__file__).parents[1]}/build/bin",
        "/usr/lib/llvm-22/bin",
        os.path.dirname(sys.executable),
        *os.get_exec_path(),
    ]
)
TO_LLVM = [
    "--one-shot-bufferize=bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--convert-math-to-libm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]
FOR_IREE = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
DTYPES: dict[str, Any] = {"i1": "?", "ui8": "u1", "bf16": ml_dtypes.bfloat16}
DTYPES |= {f"{kind}{8 * size}": f"{kind}{size}" for kind in "if" for size in (1, 2, 4, 8)}


def find(tool: str) -> Path:
    found = shutil.which(tool, path=PATH)
    if not found:
        raise RuntimeError(f"cannot find {tool}")
    return Path(found).resolve()


def call(tool: str, *arguments: str | Path, given: bytes = b"") -> bytes:
    done = subprocess.run([find(tool), *arguments], input=given, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{tool} ended with status {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done.stdout


def spell(port: Port, shape: Sequence[int | str], kind: str = "tensor") -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"{kind}<{sizes}{port['type'].removeprefix('u')}>"


def define_input(name: str, port: Port, array: NDArray[Any]) -> list[str]:
    data = json.dumps(array.tolist()) if array.dtype == bool else f'"0x{array.tobytes().hex()}"'
    static = spell(port, array.shape)
    return [
        f"{name}_data = arith.constant dense<{data if array.size else ''}> : {static}",
        f"{name} = tensor.cast {name}_data : {static} to {spell(port, port['shape'])}",
    ]


def write_output(name: str, port: Port) -> list[str]:
    """Writes a tensor's sizes to standard output, and then its bytes."""
    tensor, memref = spell(port, port["shape"]), spell(port, port["shape"], "memref")
    lines = [
        f"{name}_buffer = bufferization.to_buffer {name} read_only : {tensor} to {memref}",
        f"{name}_data = memref.extract_aligned_pointer_as_index {name}_buffer : {memref} -> index",
        f"{name}_bytes0 = arith.constant {np.dtype(DTYPES[port['type']]).itemsize} : index",
    ]
    for axis in range(len(port["shape"])):
        lines += [
            f"{name}_axis{axis} = arith.constant {axis} : index",
            f"{name}_size{axis} = tensor.dim {name}, {name}_axis{axis} : {tensor}",
            f"{name}_bytes{axis + 1} = arith.muli {name}_bytes{axis}, {name}_size{axis} : index",
            f"memref.store {name}_size{axis}, %word[] : memref<index>",
            "func.call @write(%stdout, %word_data, %word_bytes) : (i32, index, index) -> index",
        ]
    size = f"{name}_bytes{len(port['shape'])}"
    return [*lines, f"func.call @write(%stdout, {name}_data, {size}) : (i32, index, index) -> index"]


def read_output(stream: io.BytesIO, port: Port) -> NDArray[Any]:
    shape, dtype = np.frombuffer(stream.read(8 * len(port["shape"])), "i8"), np.dtype(DTYPES[port["type"]])
    return np.frombuffer(stream.read(shape.prod() * dtype.itemsize), dtype).reshape(shape)


def run_mlir_runner(lowered: Path, inputs: list[Port], outputs: list[Port], feeds: list[Tensors]) -> list[Tensors]:
    """mlir-runner passes no arguments, so a function is added that calls the model with constants."""
    lines = [
        "func.func private @write(i32, index, index) -> index",
        "func.func @run() {",
        "%stdout = arith.constant 1 : i32",
        "%word = memref.alloca() : memref<index>",
        "%word_data = memref.extract_aligned_pointer_as_index %word : memref<index> -> index",
        "%word_bytes = arith.constant 8 : index",
    ]
    types = [", ".join(spell(port, port["shape"]) for port in ports) for ports in (inputs, outputs)]
    for n, feed in enumerate(feeds):
        arguments, results = [f"%x{n}_{i}" for i in range(len(inputs))], [f"%y{n}_{i}" for i in range(len(outputs))]
        for name, port in zip(arguments, inputs, strict=True):
            lines += define_input(name, port, feed[port["name"]])
        lines.append(f"{', '.join(results)} = func.call @main({', '.join(arguments)}) : ({types[0]}) -> ({types[1]})")
        for name, port in zip(results, outputs, strict=True):
            lines += write_output(name, port)
    source = lowered.read_text().replace("func.func", "\n".join([*lines, "return", "}", "func.func"]), 1)
    support = find("mlir-runner").parents[1] / "lib/libmlir_c_runner_utils.so"
    code = call("mlir-opt", *TO_LLVM, given=source.encode())
    stream = io.BytesIO(
        call("mlir-runner", "-e=run", "--entry-point-result=void", f"--shared-libs={support}", given=code)
    )
    return [{port["name"]: read_output(stream, port) for port in outputs} for _ in feeds]


def run_iree(lowered: Path, inputs: list[Port], outputs: list[Port], feeds: list[Tensors]) -> list[Tensors]:
    module, results = lowered.with_suffix(".vmfb"), []
    call("iree-compile", lowered, *FOR_IREE, "-o", module)
    given, made = (
        [lowered.with_name(f"{kind}{i}.npy") for i in range(len(ports))]
        for kind, ports in (("x", inputs), ("y", outputs))
    )
    for feed in feeds:
        for path, port in zip(given, inputs, strict=True):
            np.save(path, feed[port["name"]])
        flags = [*(f"--input=@{path}" for path in given), *(f"--output=@{path}" for path in made)]
        call("iree-run-module", f"--module={module}", "--function=main", *flags)
        results.append(
            {port["name"]: np.load(path).view(DTYPES[port["type"]]) for path, port in zip(made, outputs, strict=True)}
        )
    return results


def run(model: Path, feeds: list[Tensors], iree: bool = False) -> list[Tensors]:
    """The outputs for each of `feeds`."""
    described = json.loads(call("mod-opt", model, "--mod-describe"))
    with tempfile.TemporaryDirectory() as folder:
        lowered = Path(folder, "upstream.mlir")
        call("mod-opt", model, "--mod-to-linalg", "-o", lowered)
        return (run_iree if iree else run_mlir_runner)(lowered, described["inputs"], described["outputs"], feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--inputs", type=Path, required=True)
    parser.add_argument("--outputs", type=Path, required=True)
    parser.add_argument("--iree", action="store_true", help="use IREE's CPU target, in place of mlir-runner")
    args = parser.parse_args()
    try:
        (outputs,) = run(args.model, [{path.stem: np.load(path) for path in args.inputs.glob("*.npy")}], args.iree)
    except KeyError as missing:
        sys.exit(f"error: {args.inputs} has no file for the input {missing}")
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    args.outputs.mkdir(parents=True, exist_ok=True)
    for name, array in outputs.items():
        np.save(args.outputs / f"{name.replace('/', '_')}.npy", array)


if __name__ == "__main__":
    main()
