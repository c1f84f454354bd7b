"""A compiled library, through the C API of mod_runtime.h."""

import _ctypes
import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._tools import Error, PathLike

_Shape = POINTER(c_int64)
_BFLOAT16 = 16
_DTYPES = {1: "f4", 2: "u1", 3: "i1", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("shape", _Shape), ("memory", c_int32))


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int32), ("rank", c_int32), ("shape", _Shape))


class _Profile(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("label", c_char_p), ("seconds", c_double), ("work", c_int64))


class Launch(NamedTuple):
    """One launch of a kernel. `work` counts the multiply-adds of a product, and the rows of anything else."""

    kernel: str
    node: str
    seconds: float
    work: int


def _to_numpy_type(code: int) -> np.dtype[Any]:
    if code != _BFLOAT16:
        return np.dtype(_DTYPES[code])
    import ml_dtypes  # NumPy has no bfloat16 of its own.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def _view(arrays: list[NDArray[Any]], ports: list[_Port]) -> ctypes.Array[_Tensor]:
    tensors = (
        _Tensor(array.ctypes.data, port.dtype, array.ndim, (c_int64 * array.ndim)(*array.shape))
        for array, port in zip(arrays, ports, strict=True)
    )
    return (_Tensor * len(arrays))(*tensors)


def _close(api: ctypes.CDLL, model: c_void_p, session: c_void_p) -> None:
    api.mod_session_free(session)
    api.mod_model_free(model)
    _ctypes.dlclose(api._handle)


class Model:
    """A library with one session. Calls from several threads take turns."""

    def __init__(self, path: PathLike, threads: int = 0) -> None:
        try:
            self._api = api = ctypes.CDLL(os.path.abspath(path))
            api.mod_get_program.restype = c_void_p
        except (OSError, AttributeError) as error:
            raise Error(f"cannot load {os.fspath(path)}: {error}") from None
        api.mod_last_error.restype = c_char_p
        api.mod_session_workspace_bytes.restype = c_size_t
        self._lock = threading.Lock()
        self._model, self._session = c_void_p(), c_void_p()
        weakref.finalize(self, _close, api, self._model, self._session)
        self._check(api.mod_model_load(c_void_p(api.mod_get_program()), None, byref(self._model)))
        self._check(api.mod_session_create(self._model, threads, byref(self._session)))
        self._inputs = self._read_array(api.mod_model_inputs, self._model, _Port)
        self._outputs = self._read_array(api.mod_model_outputs, self._model, _Port)

    def _check(self, status: int) -> None:
        if status:
            raise Error(self._api.mod_last_error().decode(errors="replace"))

    @staticmethod
    def _read_array(function: Any, owner: c_void_p, element: type[ctypes.Structure]) -> list[Any]:
        function.restype, count = POINTER(element), c_size_t()
        first = function(owner, byref(count))
        return [first[i] for i in range(count.value)]

    def _read_inputs(self, given: Mapping[str, ArrayLike]) -> list[NDArray[Any]]:
        names = [port.name.decode() for port in self._inputs]
        if set(given) != set(names):
            raise Error(f"expected the inputs {names}, got {list(given)}")
        arrays = [np.asarray(given[name], order="C") for name in names]
        for name, port, array in zip(names, self._inputs, arrays, strict=True):
            if array.dtype != _to_numpy_type(port.dtype):
                raise Error(f"input '{name}': expected {_to_numpy_type(port.dtype)}, got {array.dtype}")
        return arrays

    def _run(self, given: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        arrays = self._read_inputs(given)
        inputs, outputs = _view(arrays, self._inputs), {}
        for i, port in enumerate(self._outputs):
            shape = (c_int64 * port.rank)()
            self._check(self._api.mod_session_output_shape(self._session, inputs, c_size_t(i), shape))
            outputs[port.name.decode()] = np.empty(tuple(shape), _to_numpy_type(port.dtype))
        self._check(self._api.mod_session_run(self._session, inputs, _view(list(outputs.values()), self._outputs)))
        return outputs

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, NDArray[Any]]:
        """Runs the model, without holding the GIL, and returns its outputs by name."""
        with self._lock:
            return self._run(inputs)

    def profile(self, /, **inputs: ArrayLike) -> list[Launch]:
        """Runs the model, and returns its launches in order."""
        with self._lock:
            self._api.mod_session_set_profiling(self._session, 1)
            try:
                self._run(inputs)
                entries = self._read_array(self._api.mod_session_profile, self._session, _Profile)
                return [Launch(e.kernel.decode(), e.label.decode(), e.seconds, e.work) for e in entries]
            finally:
                self._api.mod_session_set_profiling(self._session, 0)

    @property
    def workspace_bytes(self) -> int:
        """The memory that the largest run so far needed, besides weights, inputs and outputs."""
        return int(self._api.mod_session_workspace_bytes(self._session))


def load(path: PathLike, threads: int = 0) -> Model:
    """Loads the library `path`, with its weights beside it. 0 threads means one per core."""
    return Model(path, threads)
