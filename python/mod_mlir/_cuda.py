"""NVIDIA's driver, through ctypes."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from numpy.typing import NDArray

from ._tools import Error

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


@functools.cache
def _load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"cannot load NVIDIA's driver: {error}") from None


def call(function: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function)(*arguments):
        name = c_char_p()
        _load_driver().cuGetErrorName(status, byref(name))
        raise Error(f"{function} failed with {name.value.decode() if name.value else status}")


def create(function: str, *arguments: object) -> c_void_p:
    """The handle or address that `function` returns through its first parameter."""
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


def retain_context(gpu: int) -> c_void_p:
    """The primary context. It ends, with its memory and any fault, when its last holder releases it."""
    call("cuInit", 0)
    return create("cuDevicePrimaryCtxRetain", gpu)


def release_context(gpu: int) -> None:
    call("cuDevicePrimaryCtxRelease_v2", gpu)


@contextmanager
def primary_context(gpu: int = 0) -> Iterator[None]:
    """Holds it, and makes it current."""
    call("cuCtxPushCurrent_v2", retain_context(gpu))
    try:
        yield
    finally:
        create("cuCtxPopCurrent_v2")
        release_context(gpu)


def identify(gpu: int = 0) -> tuple[str, int]:
    """A GPU's name, and its compute capability, such as 90."""
    name, major, minor = ctypes.create_string_buffer(256), c_int(), c_int()
    call("cuInit", 0)
    call("cuDeviceGetName", name, len(name), gpu)
    call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, gpu)
    call("cuDeviceGetAttribute", byref(minor), _COMPUTE_CAPABILITY_MINOR, gpu)
    return name.value.decode(), 10 * major.value + minor.value


def allocate(size: int) -> int:
    return create("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0


def upload(address: int, array: NDArray[Any]) -> None:
    """Copies a contiguous array, and waits: from pageable memory, the copy may outlast the call that starts it."""
    call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
    call("cuStreamSynchronize", None)


def download(array: NDArray[Any], address: int) -> NDArray[Any]:
    """Fills a contiguous array, and returns it."""
    call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))
    return array
