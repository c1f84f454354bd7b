"""Converts ONNX transformers to Mixture-of-Depths form, compiles them and runs them. `mod_mlir.torch` trains them."""

from ._compare import Comparison, compare
from ._description import describe
from ._device import DeviceArray
from ._fit import FitResult, fit
from ._model import Model, compile, load
from ._ports import Port
from ._pretrained import Pretrained, from_pretrained
from ._session import Launch
from ._tools import CompilerWarning, Error, add_experts, convert

__all__ = [
    "Comparison",
    "CompilerWarning",
    "DeviceArray",
    "Error",
    "FitResult",
    "Launch",
    "Model",
    "Port",
    "Pretrained",
    "add_experts",
    "compare",
    "compile",
    "convert",
    "describe",
    "fit",
    "from_pretrained",
    "load",
]
