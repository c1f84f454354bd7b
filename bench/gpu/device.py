"""Runs a library on tensors that stay on the GPU, with nothing but the driver."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mod_mlir import Error, Model
from mod_mlir._library import _view

MOD_DEVICE = 1
Arrays = Mapping[str, NDArray[Any]]


def call(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise Error(f"{function} failed with status {status}")


@contextmanager
def primary_context() -> Iterator[None]:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", None)
        call("cuDevicePrimaryCtxRelease_v2", 0)


class DeviceRun:
    """Device copies of `inputs`, and room for outputs like `outputs`, which last as long as the context.

    Each begins `offset` bytes into its allocation.
    """

    def __init__(self, model: Model, inputs: Arrays, outputs: Arrays, offset: int = 0) -> None:
        self.model, self.results = model, {name: np.empty_like(array) for name, array in outputs.items()}
        arrays = model._read_inputs(inputs)
        self.inputs, self.outputs = _view(arrays, model._inputs), _view(list(self.results.values()), model._outputs)
        for tensor, array in zip([*self.inputs, *self.outputs], [*arrays, *self.results.values()], strict=True):
            address = c_uint64()
            call("cuMemAlloc_v2", byref(address), c_size_t(array.nbytes + offset))
            tensor.data, tensor.memory = address.value + offset, MOD_DEVICE
        self.write(inputs)

    def write(self, inputs: Arrays) -> None:
        for tensor, array in zip(self.inputs, self.model._read_inputs(inputs), strict=True):
            call("cuMemcpyHtoD_v2", c_uint64(tensor.data), c_void_p(array.ctypes.data), c_size_t(array.nbytes))

    def read(self) -> Arrays:
        self.synchronize()
        for tensor, array in zip(self.outputs, self.results.values(), strict=True):
            call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(tensor.data), c_size_t(array.nbytes))
        return self.results

    def set_stream(self, stream: c_void_p | None) -> None:
        self.model._check(self.model._api.mod_session_set_stream(self.model._session, stream))

    def queue(self) -> None:
        self.model._check(self.model._api.mod_session_run(self.model._session, self.inputs, self.outputs))

    def synchronize(self) -> None:
        self.model._check(self.model._api.mod_session_synchronize(self.model._session))

    def finish(self) -> None:
        self.queue()
        self.synchronize()
