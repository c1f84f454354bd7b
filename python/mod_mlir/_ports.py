"""A model's inputs and outputs, and the inputs that can be made from the others."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_size_t
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _session
from ._defaults import SessionWithDefaults
from ._dlpack import get_numpy_type

MADE_ROLES = ("mask", "inverted_mask", "positions", "token_types")


class _InputInfo(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("is_source", c_int32), ("axes", POINTER(c_char_p)))


class Port(NamedTuple):
    """An input or an output. A size that varies is -1.

    Only an input has the rest. Its `role` is as `describe` gives it, and `axes` names its sizes. Decoding takes one
    that `is_source` once a sequence.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    role: str | None = None
    is_source: bool = False
    axes: tuple[str, ...] = ()


def _publish(port: _session.Port) -> Port:
    return Port(port.name, get_numpy_type(_session.DTYPE_NAMES[port.dtype]), port.shape)


class SessionWithPorts(SessionWithDefaults):
    @cached_property
    def inputs(self) -> Mapping[str, Port]:
        """By name, in order. The first release's libraries know no roles."""
        ports = {port.name: _publish(port) for port in self._inputs}
        for i, port in enumerate(ports.values() if hasattr(self._api, "mod_model_input_info") else ()):
            self._api.mod_model_input_info.restype = POINTER(_InputInfo)
            info = self._api.mod_model_input_info(self._model, c_size_t(i)).contents
            axes = tuple(axis.decode() for axis in info.axes[: len(port.shape)])
            ports[port.name] = port._replace(role=info.role.decode() or None, is_source=bool(info.is_source), axes=axes)
        return ports

    @cached_property
    def outputs(self) -> Mapping[str, Port]:
        """By name, in order."""
        return {port.name: _publish(port) for port in self._outputs}


def make_inputs(ports: Mapping[str, Port], given: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """The masks, positions and token types that `given` lacks, where it has their sizes and the model has no cache."""
    if any(port.role == "cache" for port in ports.values()):
        return {}
    sizes: dict[str, int] = {}
    real: dict[tuple[str, ...], Any] = {}
    for name, array in given.items():
        sizes.update(zip(ports[name].axes, array.shape, strict=False))
        if ports[name].role in ("mask", "inverted_mask"):
            real.setdefault(ports[name].axes, name)
    made = {}
    for name, port in ports.items():
        shape = [sizes.get(axis, size) for axis, size in zip(port.axes, port.shape, strict=False)]
        if name in given or port.role not in MADE_ROLES or len(shape) != 2 or -1 in shape:
            continue
        made[name] = np.full(shape, port.role == "mask", port.dtype)
        if port.role == "positions":
            shown = np.ones(shape, bool)
            if (mask := real.get(port.axes)) and given[mask].shape == shown.shape:
                values = given[mask] if isinstance(given[mask], np.ndarray) else given[mask].numpy()
                shown = (values == 0) != (ports[mask].role == "mask")
            made[name][:] = shown.cumsum(1) - shown
    return made
