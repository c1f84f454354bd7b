#!/usr/bin/env python3
"""Replay calibration cases on a libcuda.so.1: the emulator's, or a real one.

Cases for a newer GPU than the device are skipped. The exit status is 0 if at
least one case ran and all that ran passed.

A case is a folder with kernel.ptx, .npy files and launch.json, whose keys are:

  entry, target  The kernel's name, and its PTX target.
  grid, block    Three integers each.
  dynamic_shared_bytes
  buffers        By name: dtype (f32, f16, i32, or bf16 stored as uint16), shape,
                 and optionally the files input and expected. Without input it
                 starts uninitialised. expected comes with atol and rtol.
  args           One for each parameter, by kind: buffer, with a buffer's name;
                 i32, i64 or f32, with a value; null; or tensor_map, with buffer,
                 dtype, global_dims, global_strides_bytes, box_dims,
                 element_strides and swizzle_bytes.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from ctypes import c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

sys.path.append(str(Path(__file__).parent / "../../../python"))
from mod_mlir import Error
from mod_mlir._cuda import allocate, call, create, download, identify, primary_context, upload

Array = NDArray[Any]
Json = Mapping[str, Any]

STORAGE = {"bf16": np.uint16, "f16": np.float16, "f32": np.float32, "i32": np.int32}
SCALARS = {"i32": c_int32, "i64": c_int64, "f32": c_float}
TENSOR_MAP_TYPES = {"i32": 3, "f16": 6, "f32": 7, "bf16": 9}
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
TENSOR_MAP_BYTES = 128
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def supports(capability: int, target: str) -> bool:
    """A target with a suffix, such as sm_90a, runs on that chip alone."""
    number, suffix = re.findall(r"(\d+)(\w*)", target)[0]
    return capability == int(number) if suffix else capability >= int(number)


def empty(buffer: Json) -> Array:
    return np.empty(buffer["shape"], STORAGE[buffer["dtype"]])


def place(folder: Path, buffer: Json) -> c_uint64:
    host = empty(buffer)
    address = allocate(host.nbytes)
    if "input" in buffer:
        host[...] = np.load(folder / buffer["input"])
        upload(address, host)
    return c_uint64(address)


def tensor_map(arg: Json, address: c_uint64) -> Any:
    storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    padding = -ctypes.addressof(storage) % TENSOR_MAP_BYTES
    result = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(storage, padding)
    rank = len(arg["global_dims"])
    tensor = [(c_uint64 * rank)(*arg[key]) for key in ("global_dims", "global_strides_bytes")]
    box = [(c_uint32 * rank)(*arg[key]) for key in ("box_dims", "element_strides")]
    dtype, swizzle = TENSOR_MAP_TYPES[arg["dtype"]], TENSOR_MAP_SWIZZLES[arg["swizzle_bytes"]]
    call("cuTensorMapEncodeTiled", result, dtype, rank, address, *tensor, *box, 0, swizzle, 0, 0)
    return result


def argument(arg: Json, addresses: Mapping[str, c_uint64]) -> Any:
    if arg["kind"] == "tensor_map":
        return tensor_map(arg, addresses[arg["buffer"]])
    if arg["kind"] == "buffer":
        return addresses[arg["buffer"]]
    if arg["kind"] == "null":
        return c_uint64(0)
    if arg["kind"] not in SCALARS:
        raise Error(f"arguments of kind {arg['kind']} are not supported")
    return SCALARS[arg["kind"]](arg["value"])


def as_numbers(stored: Array, dtype: str) -> Array:
    if dtype == "bf16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64)


def compare(name: str, got: Array, expected: Array, buffer: Json) -> None:
    got, expected = as_numbers(got, buffer["dtype"]), as_numbers(expected, buffer["dtype"])
    wrong = ~np.isclose(got, expected, buffer["rtol"], buffer["atol"], equal_nan=True)
    if wrong.any():
        first = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise Error(
            f"{wrong.sum()} of {wrong.size} values of {name} are wrong; "
            f"at {first} expected {expected[first]}, got {got[first]}"
        )


@primary_context()
def replay(folder: Path, launch: Json, ptx: bytes) -> None:
    """Unless the caller holds the context, each case gets a new one, so that its fault spares the next."""
    function = create("cuModuleGetFunction", create("cuModuleLoadData", ptx), launch["entry"].encode())
    shared = launch["dynamic_shared_bytes"]
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)

    buffers = launch["buffers"]
    addresses = {name: place(folder, buffer) for name, buffer in buffers.items()}
    values = [argument(arg, addresses) for arg in launch["args"]]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (*launch["grid"], *launch["block"], shared)
    call("cuLaunchKernel", function, *sizes, None, pointers, None)
    call("cuCtxSynchronize")

    for name, buffer in buffers.items():
        if "expected" in buffer:
            got = download(empty(buffer), addresses[name].value)
            compare(name, got, np.load(folder / buffer["expected"]), buffer)


def delete_each(folder: Path, launch: Json, prefix: str) -> Iterator[bool]:
    """Whether the case fails without each instruction that starts with `prefix`.

    A poll of an mbarrier is deleted by making it succeed at once.
    """
    ptx = (folder / "kernel.ptx").read_text()
    for match in re.finditer(rf"^[ \t]*(?:@\S+\s+)?{re.escape(prefix)}[^;]*;", ptx, re.MULTILINE):
        poll = re.search(r"mbarrier\.\w+_wait\S*\s+([^,]+),", match[0])
        rest = f"mov.pred {poll[1]}, 1;" if poll else ""
        try:
            replay(folder, launch, (ptx[: match.start()] + rest + ptx[match.end() :]).encode())
        except Error:
            yield True
        else:
            line = ptx.count("\n", 0, match.start()) + 1
            print(f"missed {folder.name}: {prefix} at line {line}")
            yield False


def main() -> int:
    parser = argparse.ArgumentParser(description="Replay calibration cases on a CUDA driver.")
    parser.add_argument("cases", type=Path, help="folder with one subfolder per case")
    parser.add_argument("--libcuda", default="libcuda.so.1", help="default: the system's driver")
    parser.add_argument("--only", default="", help="keep the cases whose name contains this")
    parser.add_argument(
        "--delete", action="append", default=[], metavar="PREFIX", help="also replay without each such instruction"
    )
    options = parser.parse_args()
    try:
        ctypes.CDLL(options.libcuda)  # Once it is loaded, dlopen finds it by its name.
        device, capability = identify()
    except (OSError, Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    passed = failed = skipped = 0
    caught: dict[str, list[bool]] = {prefix: [] for prefix in options.delete}
    for path in sorted(options.cases.glob("*/launch.json")):
        name, launch = path.parent.name, json.loads(path.read_text())
        if options.only not in name:
            continue
        if not supports(capability, launch["target"]):
            skipped += 1
            print(f"skip {name}: needs {launch['target']}")
            continue
        start = time.perf_counter()
        try:
            replay(path.parent, launch, path.with_name("kernel.ptx").read_bytes())
        except Error as error:
            failed += 1
            print(f"FAIL {name}: {error}")
        else:
            passed += 1
            print(f"pass {name} ({time.perf_counter() - start:.2f} s)")
            for prefix, results in caught.items():
                results.extend(delete_each(path.parent, launch, prefix))
    for prefix, results in caught.items():
        print(f"{prefix}: {sum(results)} of {len(results)} deletions caught")
    print(f"{device}: {passed} passed, {failed} failed, {skipped} skipped")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
