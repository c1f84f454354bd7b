#!/usr/bin/env python3
"""Replay calibration cases on a libcuda.so.1: the emulator's, or a real one.

A case is a folder holding kernel.ptx, launch.json and .npy files, as described
in docs/emulator.md. Cases for a newer GPU than the device are skipped. The exit
status is 0 if at least one case ran and all that ran passed.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from ctypes import byref, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Json = Mapping[str, Any]

STORAGE = {"bf16": np.uint16, "f16": np.float16, "f32": np.float32, "i32": np.int32}
SCALARS = {"i32": c_int32, "i64": c_int64, "f32": c_float}
TENSOR_MAP_TYPES = {"i32": 3, "f16": 6, "f32": 7, "bf16": 9}
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
TENSOR_MAP_BYTES = 128
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CaseError(Exception):
    """A driver call failed, or a result is wrong."""


class Driver:
    """Device 0 of a CUDA driver library."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self.call("cuInit", 0)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), 0)
        self.name = name.value.decode()
        major = self._attribute(COMPUTE_CAPABILITY_MAJOR)
        self.capability = 10 * major + self._attribute(COMPUTE_CAPABILITY_MINOR)

    def call(self, function: str, *args: object) -> None:
        status = getattr(self._library, function)(*args)
        if status != 0:
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise CaseError(f"{function}: {name.value.decode() if name.value else status}")

    def _attribute(self, attribute: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), attribute, 0)
        return value.value

    def __enter__(self) -> None:
        """Start a fresh context, so that one case's fault spares the next."""
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def __exit__(self, *exception: object) -> None:
        self.call("cuCtxPopCurrent_v2", None)
        self.call("cuDevicePrimaryCtxRelease_v2", 0)

    def supports(self, target: str) -> bool:
        """A target with a suffix, such as sm_90a, runs on that chip alone."""
        number, suffix = re.findall(r"(\d+)(\w*)", target)[0]
        return self.capability == int(number) if suffix else self.capability >= int(number)


def empty(buffer: Json) -> Array:
    return np.empty(buffer["shape"], STORAGE[buffer["dtype"]])


def upload(driver: Driver, folder: Path, buffer: Json) -> c_uint64:
    host, address = empty(buffer), c_uint64()
    driver.call("cuMemAlloc_v2", byref(address), c_size_t(host.nbytes))
    if "input" in buffer:
        host[...] = np.load(folder / buffer["input"])
        driver.call("cuMemcpyHtoD_v2", address, c_void_p(host.ctypes.data), c_size_t(host.nbytes))
    return address


def download(driver: Driver, address: c_uint64, buffer: Json) -> Array:
    host = empty(buffer)
    driver.call("cuMemcpyDtoH_v2", c_void_p(host.ctypes.data), address, c_size_t(host.nbytes))
    return host


def tensor_map(driver: Driver, arg: Json, address: c_uint64) -> Any:
    storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    padding = -ctypes.addressof(storage) % TENSOR_MAP_BYTES
    result = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(storage, padding)
    rank = len(arg["global_dims"])
    tensor = [(c_uint64 * rank)(*arg[key]) for key in ("global_dims", "global_strides_bytes")]
    box = [(c_uint32 * rank)(*arg[key]) for key in ("box_dims", "element_strides")]
    dtype, swizzle = TENSOR_MAP_TYPES[arg["dtype"]], TENSOR_MAP_SWIZZLES[arg["swizzle_bytes"]]
    driver.call("cuTensorMapEncodeTiled", result, dtype, rank, address, *tensor, *box, 0, swizzle, 0, 0)
    return result


def argument(driver: Driver, arg: Json, addresses: Mapping[str, c_uint64]) -> Any:
    if arg["kind"] == "tensor_map":
        return tensor_map(driver, arg, addresses[arg["buffer"]])
    if arg["kind"] == "buffer":
        return addresses[arg["buffer"]]
    if arg["kind"] == "null":
        return c_uint64(0)
    if arg["kind"] not in SCALARS:
        raise CaseError(f"arguments of kind {arg['kind']} are not supported")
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
        raise CaseError(
            f"{wrong.sum()} of {wrong.size} values of {name} are wrong; "
            f"at {first} expected {expected[first]}, got {got[first]}"
        )


def replay(driver: Driver, folder: Path, launch: Json, ptx: bytes) -> None:
    module, function = c_void_p(), c_void_p()
    driver.call("cuModuleLoadData", byref(module), ptx)
    driver.call("cuModuleGetFunction", byref(function), module, launch["entry"].encode())
    shared = launch["dynamic_shared_bytes"]
    driver.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)

    buffers = launch["buffers"]
    addresses = {name: upload(driver, folder, buffer) for name, buffer in buffers.items()}
    values = [argument(driver, arg, addresses) for arg in launch["args"]]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (*launch["grid"], *launch["block"], shared)
    driver.call("cuLaunchKernel", function, *sizes, None, pointers, None)
    driver.call("cuCtxSynchronize")

    for name, buffer in buffers.items():
        if "expected" in buffer:
            got = download(driver, addresses[name], buffer)
            compare(name, got, np.load(folder / buffer["expected"]), buffer)


def delete_each(driver: Driver, folder: Path, launch: Json, prefix: str) -> Iterator[bool]:
    """Whether the case fails without each instruction that starts with `prefix`.

    A poll of an mbarrier is deleted by making it succeed at once.
    """
    ptx = (folder / "kernel.ptx").read_text()
    for match in re.finditer(rf"^[ \t]*(?:@\S+\s+)?{re.escape(prefix)}[^;]*;", ptx, re.MULTILINE):
        poll = re.search(r"mbarrier\.\w+_wait\S*\s+([^,]+),", match[0])
        rest = f"mov.pred {poll[1]}, 1;" if poll else ""
        try:
            with driver:
                replay(driver, folder, launch, (ptx[: match.start()] + rest + ptx[match.end() :]).encode())
        except CaseError:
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
        driver = Driver(options.libcuda)
    except (OSError, CaseError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    passed = failed = skipped = 0
    caught: dict[str, list[bool]] = {prefix: [] for prefix in options.delete}
    for path in sorted(options.cases.glob("*/launch.json")):
        name, launch = path.parent.name, json.loads(path.read_text())
        if options.only not in name:
            continue
        if not driver.supports(launch["target"]):
            skipped += 1
            print(f"skip {name}: needs {launch['target']}")
            continue
        start = time.perf_counter()
        try:
            with driver:
                replay(driver, path.parent, launch, path.with_name("kernel.ptx").read_bytes())
        except CaseError as error:
            failed += 1
            print(f"FAIL {name}: {error}")
        else:
            passed += 1
            print(f"pass {name} ({time.perf_counter() - start:.2f} s)")
            for prefix, results in caught.items():
                results.extend(delete_each(driver, path.parent, launch, prefix))
    for prefix, results in caught.items():
        print(f"{prefix}: {sum(results)} of {len(results)} deletions caught")
    print(f"{driver.name}: {passed} passed, {failed} failed, {skipped} skipped")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
