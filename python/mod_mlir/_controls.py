"""The input that `--mod-add-controls` gives a model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ._session import Port
from ._tools import Error

CONTROLS = "mod.controls"
Control = float | Sequence[float]
"""One value, or one for each routed block or sublayer."""


def make_controls(port: Port, capacity: Control, threshold: Control) -> NDArray[np.float32]:
    controls = np.empty(port.shape, np.float32)
    for column, name, value in zip(controls.T, ("capacity", "threshold"), (capacity, threshold), strict=True):
        try:
            column[:] = value
        except (ValueError, TypeError):
            raise Error(f"expected '{name}' to be one number or {len(column)}, got {value!r}") from None
    if not ((controls[:, 0] > 0) & (controls[:, 0] <= 1)).all():
        raise Error(f"expected a capacity in (0, 1], got {capacity}")
    if np.isnan(controls[:, 1]).any():
        raise Error(f"expected a threshold that is a number, got {threshold}")
    return controls
