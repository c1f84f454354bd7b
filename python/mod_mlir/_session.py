"""The C API of mod_runtime.h."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from ._files import close_library, get_weights_path, open_library
from ._tools import Error, PathLike

Shape = tuple[int, ...]

# Each mod_dtype, by the name that NumPy and PyTorch both give it.
DTYPE_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}


class Tensor(ctypes.Structure):
    """A mod_tensor."""

    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("memory", c_int32),
    )


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int32), ("rank", c_int32), ("shape", POINTER(c_int64)))


class _Entry(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("inputs", POINTER(_Port)),
        ("outputs", POINTER(_Port)),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
    )


class _Profile(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("label", c_char_p), ("seconds", c_double), ("work", c_int64))


class Port(NamedTuple):
    """An input or an output. `dtype` is a mod_dtype, and a size that varies is -1."""

    name: str
    dtype: int
    shape: Shape

    def describe(self, address: int, shape: Sequence[int], on_device: bool = False) -> Tensor:
        return Tensor(address, self.dtype, len(shape), (c_int64 * len(shape))(*shape), on_device)


class Entry(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: list[Port]


class Launch(NamedTuple):
    """One launch of a kernel. `work` counts the multiply-adds of a product, and the rows of anything else."""

    kernel: str
    node: str
    seconds: float
    work: int


def as_array(tensors: Sequence[Tensor]) -> ctypes.Array[Tensor]:
    return (Tensor * len(tensors))(*tensors)


def _read_array(function: Any, owner: c_void_p, element: type[ctypes.Structure]) -> list[Any]:
    function.restype, count = POINTER(element), c_size_t()
    first = function(owner, byref(count))
    return [first[i] for i in range(count.value)]


def _read_ports(ports: list[_Port]) -> list[Port]:
    return [Port(port.name.decode(), port.dtype, tuple(port.shape[: port.rank])) for port in ports]


def _read_entry(entry: _Entry) -> Entry:
    inputs, outputs = entry.inputs[: entry.input_count], entry.outputs[: entry.output_count]
    return Entry(entry.name.decode(), _read_ports(inputs), _read_ports(outputs))


def _close(api: ctypes.CDLL, model: c_void_p, session: c_void_p) -> None:
    api.mod_session_free(session)
    api.mod_model_free(model)
    close_library(api)


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _recover_sessions() -> None:
    """In the child of a fork, the threads that were running a session are gone."""
    for session in list(_sessions):
        if session._lock.acquire(blocking=False):
            session._lock.release()
        else:
            session._recover()


os.register_at_fork(after_in_child=_recover_sessions)


class Session:
    """A library and one session of it, for subclasses that each run one kind of tensor while they hold `_lock`.

    ctypes releases the GIL for every call.
    """

    def __init__(self, path: PathLike, threads: int = 0, *, within_quota: bool = False) -> None:
        try:
            self._api = api = open_library(path)
            api.mod_get_program.restype = c_void_p
            api.mod_model_target.restype = api.mod_last_error.restype = c_char_p
        except OSError as error:
            raise Error(f"cannot load {os.fspath(path)}: {error.strerror or error}") from None
        except AttributeError:
            raise Error(f"cannot load {os.fspath(path)}: it is not a library of mod-compile") from None
        api.mod_session_workspace_bytes.restype = c_size_t
        self._lock = threading.RLock()
        self._model, self._session = c_void_p(), c_void_p()
        # At exit a daemon thread may still be running it.
        weakref.finalize(self, _close, api, self._model, self._session).atexit = False
        weights = os.fsencode(get_weights_path(path))
        self._check(api.mod_model_load(c_void_p(api.mod_get_program()), weights, byref(self._model)))
        self._threads = min(threads, api.mod_count_cores()) if within_quota else threads
        self._check(api.mod_session_create(self._model, self._threads, byref(self._session)))
        self._inputs = _read_ports(_read_array(api.mod_model_inputs, self._model, _Port))
        self._outputs = _read_ports(_read_array(api.mod_model_outputs, self._model, _Port))
        _sessions.add(self)

    def _recover(self) -> None:
        """Leaves behind a session that is stuck in the middle of a call, with its sequences."""
        self._lock = threading.RLock()
        if not self.target.startswith("sm_"):  # The driver itself does not survive a fork.
            self._check(self._api.mod_session_create(self._model, self._threads, byref(self._session)))

    @property
    def target(self) -> str:
        """The kernels that run here: avx2, avx512, sm_80 or sm_90a."""
        return str(self._api.mod_model_target(self._model).decode())

    @property
    def workspace_bytes(self) -> int:
        """The memory that the largest run so far needed, besides weights, inputs and outputs."""
        return int(self._api.mod_session_workspace_bytes(self._session))

    def _check(self, status: int) -> None:
        if status:
            raise Error(self._api.mod_last_error().decode(errors="replace"))

    def _read_entries(self) -> dict[str, Entry]:
        entries = map(_read_entry, _read_array(self._api.mod_model_entries, self._model, _Entry))
        return {entry.name: entry for entry in entries}

    def _find_shapes(self, outputs: Sequence[Port], inputs: ctypes.Array[Tensor]) -> list[Shape]:
        """Of all the outputs of the session's current entry."""
        shapes = [(c_int64 * len(port.shape))() for port in outputs]
        for i, shape in enumerate(shapes):
            self._check(self._api.mod_session_output_shape(self._session, inputs, c_size_t(i), shape))
        return [tuple(shape) for shape in shapes]

    def _read_profile(self) -> list[Launch]:
        launches = _read_array(self._api.mod_session_profile, self._session, _Profile)
        return [Launch(each.kernel.decode(), each.label.decode(), each.seconds, each.work) for each in launches]
