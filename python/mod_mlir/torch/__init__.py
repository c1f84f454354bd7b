"""Trains a compiled model inside PyTorch, which owns the loop."""

from ._metrics import RouterMetrics
from ._module import Module

__all__ = ["Module", "RouterMetrics"]
