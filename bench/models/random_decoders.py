"""Random decoders in ONNX Runtime's own form: GroupQueryAttention, with a cache that it updates in place."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from models.shapes import HEAD_SIZE, Shape
from transformer import Graph

POSITIONS = 1024


class Decoder:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.g = shape, Graph(seed=0)
        g = self.g
        self.pasts: list[str] = []
        self.last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
        self.total = g.Cast(g.Squeeze(g.Shape("attention_mask", start=1)), to=TensorProto.INT32)
        angles = np.arange(POSITIONS)[:, None] * 1e5 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.tables = [g.constant(np.cos(angles)), g.constant(np.sin(angles))] if shape.is_llama else []

    def draw(self, rows: int, columns: int, deviation: float) -> Any:
        return (self.g.random.random((rows, columns), "f4") - 0.5) * (deviation * 12**0.5)

    def linear(self, x: str, rows: int, columns: int, gain: float = 1) -> Any:
        y = self.g.MatMul(x, self.draw(rows, columns, gain * rows**-0.5))
        return y if self.shape.is_llama else self.g.Add(y, self.g.weight(columns, scale=0.01))

    def norm(self, x: str) -> Any:
        scale = self.g.weight(self.shape.width, scale=0.1, mean=1)
        if self.shape.is_llama:
            return self.g.SimplifiedLayerNormalization(x, scale, axis=-1, epsilon=1e-5)
        return self.g.LayerNormalization(x, scale, self.g.weight(self.shape.width, scale=0.01))

    def block(self, x: str, layer: int) -> Any:
        """Its updates are small, so that a router's scores stay about normal."""
        g, s = self.g, self.shape
        self.pasts += [f"past.{layer}.key", f"past.{layer}.value"]
        packed = self.linear(self.norm(x), s.width, (s.heads + 2 * s.kv_heads) * HEAD_SIZE)
        inputs = packed, "", "", *self.pasts[-2:], self.last, self.total, *self.tables
        options = {"num_heads": s.heads, "kv_num_heads": s.kv_heads, "do_rotary": int(s.is_llama)}
        y = g.GroupQueryAttention(*inputs, **options, domain="com.microsoft")
        g.nodes[-1].output.extend(name.replace("past", "present") for name in self.pasts[-2:])
        x = g.Add(x, self.linear(y, s.width, s.width, gain=0.1))
        normed = self.norm(x)
        y = self.linear(normed, s.width, s.hidden)
        if s.is_llama:
            y = g.Mul(g.Mul(y, g.Sigmoid(y)), self.linear(normed, s.width, s.hidden))
        else:
            y = g.Gelu(y, approximate="tanh")
        return g.Add(x, self.linear(y, s.hidden, s.width, gain=0.1))

    def write(self, path: Path) -> None:
        g, s, declare = self.g, self.shape, helper.make_tensor_value_info
        table = self.draw(s.vocabulary, s.width, 1)
        x = g.Gather(table, "input_ids")
        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch", "sequence"]),
            declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
        ]
        if not s.is_llama:
            x = g.Add(x, g.Gather(self.draw(POSITIONS, s.width, 0.1), "position_ids"))
            inputs.append(declare("position_ids", TensorProto.INT64, ["batch", "sequence"]))
        for layer in range(s.layers):
            x = self.block(x, layer)
        g.MatMul(self.norm(x), table.T)
        g.nodes[-1].output[0] = "logits"
        inputs += [declare(name, TensorProto.FLOAT, ["batch", s.kv_heads, "past", HEAD_SIZE]) for name in self.pasts]
        presents = (name.replace("past", "present") for name in self.pasts)
        outputs = [declare(name, TensorProto.FLOAT, None) for name in ("logits", *presents)]
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.weights)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
