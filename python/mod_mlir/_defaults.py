"""The inputs that a caller may leave out."""

import ctypes
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dlpack import get_numpy_type
from ._session import DTYPE_NAMES, Session, Tensor


class SessionWithDefaults(Session):
    @cached_property
    def _defaults(self) -> dict[str, NDArray[Any]]:
        """By name. The first release's libraries have none."""
        defaults, value = {}, Tensor()
        for port in self._inputs if hasattr(self._api, "mod_model_default") else ():
            if self._api.mod_model_default(self._model, port.name.encode(), ctypes.byref(value)):
                array = np.empty(value.shape[: value.rank], get_numpy_type(DTYPE_NAMES[port.dtype]))
                ctypes.memmove(array.ctypes.data, value.data, array.nbytes)
                defaults[port.name] = array
        return defaults
