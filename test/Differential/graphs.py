"""A random graph that grows by steps, each of which ONNX Runtime must accept.

A step's choices depend only on its seed and on which values exist, so that deleting one step leaves the others much as
they were. That is all that shrinking needs.
"""

import random
import zlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as state

REJECTIONS = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)
LARGEST = 50_000


class UnfitError(Exception):
    """The graph has no operands for this step."""


@dataclass(frozen=True)
class Value:
    """`example` is what the first feed gives. With a `tolerance` of 0 it is exact, and so safe to round or compare."""

    name: str
    example: np.ndarray
    tolerance: float = 0
    is_size: bool = False

    @property
    def rank(self):
        return self.example.ndim

    @property
    def dtype(self):
        return self.example.dtype


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def get_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def draw(seed, dtype, shape):
    """Floats are small quarters, so that sums and products are exact. Narrow integers take all their values."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.7)
    if dtype.kind == "f":
        return np.asarray(generator.integers(-8, 9, shape) / 4, dtype)
    limits = np.iinfo(dtype if dtype.itemsize < 8 else "i2")
    return np.asarray(generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))


class Graph:
    """`sizings` give each symbol a size. Those that ONNX Runtime refuses are dropped, but the first must run."""

    def __init__(self, sizings):
        self.sizings = sizings
        self.inputs, self.nodes, self.weights, self.values = [], [], [], []
        self.random, self._prefix, self._count, self._picked = random.Random(), "", 0, []

    def grow(self, step, seed):
        """Adds what `step` builds, unless that does not run."""
        self.random.seed(seed)
        self._prefix, self._count, self._picked = f"{step.__name__}{seed}", 0, []
        parts = self.inputs, self.nodes, self.weights
        lengths = [len(part) for part in parts]
        try:
            name, *tolerance = np.atleast_1d(np.array(step(self), object))
            results = self.run([name])
        except (UnfitError, *REJECTIONS):
            results = [None]
        example = results[0] and results[0][name]
        if example is None or any(each and each[name].size > LARGEST for each in results):
            for part, length in zip(parts, lengths, strict=True):
                del part[length:]
            return
        self.sizings = [sizes for sizes, each in zip(self.sizings, results, strict=True) if each]
        is_size = step.__name__.startswith("size")
        tolerance = max([0, *tolerance, *(value.tolerance for value in self._picked)])
        self.values.append(Value(name, example, tolerance, is_size))

    def run(self, outputs):
        """The outputs for each sizing, or None where ONNX Runtime refuses it."""
        session, results = open_session(self.make_model(outputs).SerializeToString()), []
        for sizes in self.sizings:
            try:
                results.append(dict(zip(outputs, session.run(None, self.make_feed(sizes)), strict=True)))
            except REJECTIONS:
                results.append(None)
        return results

    def make_model(self, outputs):
        inputs = [helper.make_tensor_value_info(name, get_code(dtype), dims) for name, dtype, dims, _ in self.inputs]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "main", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def make_feed(self, sizes):
        return {
            name: draw(zlib.crc32(name.encode()), dtype, [sizes.get(dim, dim) for dim in dims])
            for name, dtype, _, dims in self.inputs
        }

    def find_results(self):
        """The values that no later step reads, and the sizes."""
        read = {name for node in self.nodes for name in node.input}
        made = {node.output[0] for node in self.nodes}
        return [value for value in self.values if value.name in made and (value.is_size or value.name not in read)]

    # What steps build with.

    def choose(self, *options):
        return self.random.choice(options)

    def pick(self, kinds="fiub", rank=0, exact=False, is_size=False, dtype=None):
        """An earlier value, of at least `rank` axes."""
        salt = self._make_name()
        fitting = [
            value
            for value in self.values
            if value.dtype.kind in kinds and value.rank >= rank and value.is_size == is_size
            if not (exact and value.tolerance) and (dtype is None or value.dtype == dtype)
        ]
        if not fitting:
            raise UnfitError
        self._picked.append(min(fitting, key=lambda value: random.Random(salt + value.name).random()))
        return self._picked[-1]

    def add_input(self, dtype, dims, declared=None):
        """`declared` are the names that the file gives to `dims`."""
        self.inputs.append((self._make_name(), dtype, declared or dims, dims))
        return self.inputs[-1][0]

    def op(self, kind, *operands, **attributes):
        """An operand is a value, a name, or a constant. A list is of int64."""
        domain, _, kind = kind.rpartition(".")
        names = [self._get_name(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, names, [self._make_name()], domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def cast(self, x, dtype):
        return self.op("Cast", x, to=get_code(dtype))

    def make_branch(self, build):
        """A graph for an `If`, of the nodes that `build` adds."""
        first = len(self.nodes)
        result = onnx.ValueInfoProto(name=build())
        branch = helper.make_graph(self.nodes[first:], result.name, [], [result])
        del self.nodes[first:]
        return branch

    def _get_name(self, operand):
        if isinstance(operand, Value | str):
            return getattr(operand, "name", operand)
        array = np.array(operand, "i8") if isinstance(operand, list | int) else np.asarray(operand)
        self.weights.append(numpy_helper.from_array(array, self._make_name()))
        return self.weights[-1].name

    def _make_name(self):
        self._count += 1
        return f"{self._prefix}_{self._count}"
