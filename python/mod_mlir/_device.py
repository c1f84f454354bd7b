"""Arrays in a GPU's memory, with nothing but the CUDA driver."""

import ctypes
import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _dlpack
from ._session import Shape
from ._tools import Error


@functools.cache
def _load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"a DeviceArray needs NVIDIA's driver: {error}") from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function)(*arguments):
        raise Error(f"{function} failed with CUDA status {status}")


@contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _retain_context(gpu: int) -> c_void_p:
    """The primary context, for good: an array may outlive the model that made it."""
    context = c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", byref(context), gpu)
    return context


class _Allocation:
    def __init__(self, size: int, gpu: int) -> None:
        context, address = _retain_context(gpu), c_uint64()
        with _current(context):
            _call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self.address = address.value
        weakref.finalize(self, self._free, context, address).atexit = False

    @staticmethod
    def _free(context: c_void_p, address: c_uint64) -> None:
        with _current(context):
            _call("cuMemFree_v2", address)


class DeviceArray:
    """A contiguous tensor on a GPU. `torch.from_dlpack` and its likes take it without a copy."""

    def __init__(self, view: _dlpack.View, gpu: int) -> None:
        if not view.as_numpy().flags.c_contiguous:
            raise Error("expected a tensor on the GPU to be contiguous")
        self._view, self.gpu = view, gpu
        self.address, self.shape, self.dtype = view.address, view.shape, view.dtype

    @classmethod
    def empty(cls, shape: Shape, dtype: np.dtype[Any], gpu: int) -> Self:
        memory = _Allocation(math.prod(shape) * dtype.itemsize, gpu)
        return cls(_dlpack.View(memory, memory.address, shape, dtype), gpu)

    @classmethod
    def from_numpy(cls, array: NDArray[Any], gpu: int = 0) -> Self:
        """A copy on the GPU."""
        array, copy = np.asarray(array, order="C"), cls.empty(array.shape, array.dtype, gpu)
        with _current(_retain_context(gpu)):
            _call("cuMemcpyHtoD_v2", c_uint64(copy.address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return copy

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        with _current(_retain_context(self.gpu)):
            _call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(self.address), c_size_t(array.nbytes))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.gpu

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """The run that wrote it has ended, so it is ready on any stream."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray can only be shared; its numpy() gives a copy")
        return _dlpack.lend(self._view, self.gpu)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, gpu={self.gpu})"
