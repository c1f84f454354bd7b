"""Running a compiled library on NumPy arrays and DLPack tensors."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _dlpack
from ._controls import CONTROLS, Control, make_controls
from ._device import DeviceArray, Pool
from ._ports import SessionWithPorts, make_inputs
from ._session import DTYPE_NAMES, Launch, Port, Tensor, as_array
from ._tools import Error

Input = ArrayLike | _dlpack.Producer
Array = NDArray[Any] | DeviceArray
Shapes = tuple[tuple[str, Sequence[int | str]], ...]


def _get_type(port: Port) -> np.dtype[Any]:
    return _dlpack.get_numpy_type(DTYPE_NAMES[port.dtype])


def _as_contiguous(value: Input) -> Array:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value, order="C")
    producer = cast(_dlpack.Producer, value)
    view, (kind, gpu) = _dlpack.borrow(producer), producer.__dlpack_device__()
    return DeviceArray(view, gpu) if kind == _dlpack.CUDA else np.asarray(view.as_numpy(), order="C")


def _view(arrays: Sequence[Array | None], ports: Sequence[Port]) -> ctypes.Array[Tensor]:
    def describe(array: Array | None, port: Port) -> Tensor:
        if array is None:
            return Tensor()
        if isinstance(array, DeviceArray):
            return port.describe(array.address, array.shape, on_device=True)
        return port.describe(array.ctypes.data, array.shape)

    return as_array([describe(array, port) for array, port in zip(arrays, ports, strict=True)])


class Runner(SessionWithPorts):
    """Runs whole sequences."""

    _is_busy = False
    _controls: NDArray[np.float32] | None = None
    # Finds a library for the shapes that this one refuses, if it can.
    _specialise: "Callable[[Shapes], Runner | None] | None" = None

    def __call__(self, /, **inputs: Input) -> dict[str, Any]:
        """Runs the model, without holding the GIL, and returns its outputs by name.

        They are NumPy arrays, or DeviceArrays if an input is on a GPU. A mask, token types and causal positions may be
        left out.
        """
        with self._hold():
            return self._run(inputs)

    def profile(self, /, **inputs: Input) -> list[Launch]:
        """Runs the model, and returns its launches in order."""
        with self._hold(), self._profiling():
            self._run(inputs)
            return self._read_profile()

    def tune(self, /, **inputs: Input) -> None:
        """Times each kernel's variants on this GPU, and keeps the fastest for inputs of these sizes.

        The choices are stored beside the library. No result changes.
        """
        if not hasattr(self._api, "mod_session_tune"):
            raise Error("the library is too old to tune; compile it again")
        with self._hold():
            self._run(inputs, tunes=True)

    def set_controls(self, capacity: Control = 1, threshold: Control = 0) -> None:
        """Sets the input `mod.controls` of the calls that do not give it.

        Top-k takes the lower of `capacity` and its own. A causal router selects the tokens above `threshold`.
        """
        with self._hold():
            controls = make_controls(self._get_controls_port(), capacity, threshold)
            self._check(self._api.mod_session_set_controls(self._session, ctypes.c_void_p(controls.ctypes.data)))
            self._controls = controls

    def _recover(self) -> None:
        super()._recover()
        self._is_busy = False
        if self._controls is not None:
            self._api.mod_session_set_controls(self._session, ctypes.c_void_p(self._controls.ctypes.data))

    def _get_controls_port(self) -> Port:
        for port in self._inputs:
            if port.name == CONTROLS:
                return port
        raise Error("the model has no controls; compile it with controls=True, or use --mod-add-controls")

    @contextmanager
    def _profiling(self) -> Iterator[None]:
        self._api.mod_session_set_profiling(self._session, 1)
        try:
            yield
        finally:
            self._api.mod_session_set_profiling(self._session, 0)

    @contextmanager
    def _hold(self) -> Iterator[None]:
        """For a call that changes the session. The lock lets a callback in, which may only look."""
        with self._lock:
            if self._is_busy:
                raise Error("the model is generating, so on_token cannot run or change it")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    def _read_inputs(self, given: Mapping[str, Input], decodes: bool = False) -> list[Any]:
        """Decoding makes its own, so there an input that is left out is None."""
        names = [port.name for port in self._inputs]
        if CONTROLS in names and CONTROLS not in given:
            if self._controls is None:
                self._controls = make_controls(self._get_controls_port(), 1, 0)
            given = {**given, CONTROLS: self._controls}
        given = {**self._defaults, **given}
        arrays = {port.name: self._read_input(port, given[port.name]) for port in self._inputs if port.name in given}
        is_known = len(arrays) == len(given)
        if is_known and len(arrays) < len(names) and not decodes:
            arrays |= make_inputs(self.inputs, arrays)
        if not is_known or not all(name in arrays or (decodes and self.inputs[name].role) for name in names):
            raise Error(f"expected the inputs {names}, got {list(given)}")
        return [arrays.get(name) for name in names]

    def _read_input(self, port: Port, value: Input) -> Array:
        try:
            array = _as_contiguous(value)
        except (BufferError, RuntimeError, ValueError) as error:
            raise Error(f"input '{port.name}': {error}") from None
        if array.dtype != _get_type(port):
            raise Error(f"input '{port.name}': expected {_get_type(port)}, got {array.dtype}")
        if isinstance(array, DeviceArray) and not self.target.startswith("sm_"):
            raise Error(f"input '{port.name}' is on a GPU, but the library is for {self.target}")
        return array

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(len(self._outputs))

    def _run(self, given: Mapping[str, Input], tunes: bool = False) -> dict[str, Array]:
        arrays = self._read_inputs(given)
        inputs = _view(arrays, self._inputs)
        gpu = next((array.gpu for array in arrays if isinstance(array, DeviceArray)), None)
        try:
            shapes = self._find_shapes(self._outputs, inputs)
        except Error:
            named = {port.name: array for port, array in zip(self._inputs, arrays, strict=True)}
            other = self._specialise and self._specialise(tuple((name, each.shape) for name, each in named.items()))
            if other is None:
                raise
            with other._hold():
                return other._run(named, tunes)
        kinds = list(zip(shapes, map(_get_type, self._outputs), strict=True))
        empty: Sequence[Array] = [np.empty(*kind) for kind in kinds] if gpu is None else self._pool.allocate(kinds, gpu)
        outputs = {port.name: array for port, array in zip(self._outputs, empty, strict=True)}
        run = self._api.mod_session_tune if tunes else self._api.mod_session_run
        self._check(run(self._session, inputs, _view(list(outputs.values()), self._outputs)))
        if gpu is not None:
            self._check(self._api.mod_session_synchronize(self._session))
        return outputs
