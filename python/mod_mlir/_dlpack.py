"""Reading and writing DLPack capsules, in the layout of dlpack.h."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ._session import Shape
from ._tools import Error

CPU, CUDA, PINNED = 1, 2, 3
_DEFAULT_STREAM = 1
# By DLDataTypeCode.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class Producer(Protocol):
    """A tensor of PyTorch, JAX, CuPy or any other library that speaks DLPack."""

    def __dlpack__(self, *, stream: Any = None) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_get_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_get_pointer(capsule, b"dltensor"))


def get_numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # NumPy has no bfloat16 of its own.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


class View(NamedTuple):
    """Memory that lives as long as `owner`. Strides are in bytes, or None for row-major order."""

    owner: object
    address: int
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape | None = None

    def as_numpy(self) -> NDArray[Any]:
        """Touches no element."""
        return np.asarray(_ArrayInterface(self)).view(self.dtype)


class _ArrayInterface:
    def __init__(self, view: View) -> None:
        self.view = view
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address or 1, False),  # NumPy refuses null, which an empty tensor may have.
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"V{view.dtype.itemsize}",
        }


def borrow(producer: Producer) -> View:
    """A GPU's tensor is ready for work on the default stream."""
    kind, _ = producer.__dlpack_device__()
    if kind not in (CPU, CUDA, PINNED):
        raise Error(f"expected a tensor in host or CUDA memory, got one on DLPack's device type {int(kind)}")
    # The capsule stays unconsumed, so that it releases the tensor when it dies.
    capsule = producer.__dlpack__(stream=_DEFAULT_STREAM) if kind == CUDA else producer.__dlpack__()
    tensor = _open(capsule)
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise Error(f"DLPack's type code {tensor.code} with {tensor.lanes} lanes is not supported")
    name = _KINDS[tensor.code]
    dtype = get_numpy_type(name if name == "bool" else f"{name}{tensor.bits}")
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return View(capsule, (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), dtype, strides)


def lend(view: View, gpu: int) -> object:
    """A capsule of a GPU's memory. It is NumPy's, relabelled, since a deleter in Python could outlive Python."""
    capsule = view.as_numpy().view(f"u{view.dtype.itemsize}").__dlpack__()
    tensor = _open(capsule)
    tensor.device_type, tensor.device_id = CUDA, gpu
    tensor.code = next(code for code, kind in _KINDS.items() if view.dtype.name.startswith(kind))
    return capsule
