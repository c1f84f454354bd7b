"""Converts ONNX transformers to Mixture-of-Depths form, and runs the libraries that mod-compile builds."""

from ._library import Launch, Model, load
from ._tools import Error, convert

__all__ = ["Error", "Launch", "Model", "convert", "load"]
