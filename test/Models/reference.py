"""Routing as docs/routing.md defines it, by a method that shares nothing with the compiler's."""

import math
from fractions import Fraction

import numpy as np
import onnx
from onnx import TensorProto, helper

from harness import run_onnxruntime


def select(scores, real, mode, capacity="1", keep_first=0):
    """The selected positions of one sequence."""
    tokens = np.flatnonzero(real).tolist()
    kept, rest = tokens[:keep_first], tokens[keep_first:]
    if mode == "threshold":
        return kept + [t for t in rest if scores[t] > 0]
    k = max(1, math.floor(Fraction(capacity) * len(tokens)))
    rest.sort(key=lambda t: (True, 0) if np.isnan(scores[t]) else (False, -scores[t]))
    return sorted(kept + rest[: max(0, k - len(kept))])


def run_masked(path, block, feed, chosen, gates, hides_keys):
    """Runs a model of examples/transformer.py with one block routed, by computing everything and masking."""
    model = onnx.load(path)
    nodes = list(model.graph.node)
    stream = [n for n in nodes if n.op_type == "Add" and not any(i.startswith(("w", "Where", "Mul")) for i in n.input)]
    if model.graph.name == "bert":
        stream = [n for n in nodes if n.op_type == "LayerNormalization"]
    start = stream[2 * block].output[0] if len(stream) % 2 else stream[2 * block].input[0]
    end = stream[2 * block + 1 + len(stream) % 2]
    softmax = [n for n in nodes if n.op_type == "Softmax"][block]

    nodes.insert(nodes.index(softmax), helper.make_node("Add", [softmax.input[0], "hidden"], ["masked"]))
    softmax.input[0] = "masked"
    after = nodes.index(end) + 1
    nodes[after:after] = [
        helper.make_node("Sub", ["dense", start], ["update"]),
        helper.make_node("Mul", ["update", "gates"], ["gated"]),
        helper.make_node("Add", [start, "gated"], [end.output[0]]),
    ]
    end.output[0] = "dense"
    extra = {
        "hidden": np.where(chosen | (not hides_keys), 0, -1e30).astype("f4")[:, None, None],
        "gates": np.where(chosen, gates, 0).astype("f4")[..., None],
    }
    inputs = [*model.graph.input, *(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in extra)]
    outputs = [*model.graph.output, helper.make_tensor_value_info(start, TensorProto.FLOAT, None)]
    model.graph.CopyFrom(helper.make_graph(nodes, "masked", inputs, outputs, model.graph.initializer))
    results = run_onnxruntime(model.SerializeToString(), feed | extra)
    return results["output"], results[start]
