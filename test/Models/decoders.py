"""One small decoder, in each of the forms in which decoders are published."""

import zlib

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from transformer import Graph

LAYERS, HEADS, SIZE, VOCABULARY, POSITIONS = 2, 2, 16, 101, 64
WIDTH = HEADS * SIZE
SOURCE_KINDS = "masked", "pooled", "whole"
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class Decoder:
    """`plain` has no cache, `first` only gives one, and `past` and `grouped` take one too.

    `step` takes one token, and so needs no causal mask. With `routers`, by layer, a `plain` decoder computes
    everything and keeps what `select=threshold keep-first=2 gate=one router=linear` selects.

    `cross` adds cross-attention to `encoded`. It may be `masked`, or also `pooled`, which adds the source's mean to
    every token, or `whole`, where the file begins with an encoder's block.
    """

    def __init__(self, form, cross=False, routers=None, hides_keys=False):
        self.form, self.cross, self.g, self.shared, self.presents = form, cross, Graph(0), {}, []
        g = self.g
        self.takes_cache = form in ("past", "step", "grouped")
        x = g.Gather(self.weight("tokens", VOCABULARY, WIDTH), "input_ids")
        x = g.Reshape(x, [0, 1, WIDTH]) if form == "step" else x
        real = g.Cast("attention_mask", to=TensorProto.BOOL)
        self.visible = g.Unsqueeze(real, [1, 2])
        self.total = g.Squeeze(g.Shape("attention_mask", start=1))
        if form != "step":
            first = g.Squeeze(g.Shape("past.0.key", start=2, end=3)) if self.takes_cache else 0
            queries = g.Add(g.Range(0, g.Squeeze(g.Shape("input_ids", start=1)), 1), first)
            self.visible = g.And(self.visible, g.LessOrEqual(g.Range(0, self.total, 1), g.Unsqueeze(queries, [1])))
        self.source, self.shown = "encoded", None
        if cross in SOURCE_KINDS:
            self.shown = g.Unsqueeze(g.Cast("source_mask", to=TensorProto.BOOL), [1, 2])
        if cross == "pooled":
            x = g.Add(x, g.ReduceMean("encoded", [1]))
        if cross == "whole":
            q, k, v = (self.split(self.linear(self.norm("encoded", "encoder"), f"encoder.{part}")) for part in "qkv")
            y = g.Add("encoded", self.linear(self.attend(q, k, v, self.shown), "encoder.o"))
            self.source = g.Add(y, self.linear(g.Tanh(self.norm(y, "encoder.mlp")), "encoder.down"))
        for layer in range(LAYERS):
            if layer not in (routers or {}):
                x = self.block(x, layer, self.visible)
                continue
            is_kept = g.LessOrEqual(g.CumSum("attention_mask", 1), 2)
            chosen = g.And(real, g.Or(is_kept, g.Greater(g.MatMul(x, routers[layer]), 0.0)))
            visible = g.And(self.visible, g.Unsqueeze(chosen, [1, 2])) if hides_keys else self.visible
            x = g.Where(g.Unsqueeze(chosen, [2]), self.block(x, layer, visible), x)
        self.logits = self.linear(self.norm(x, "last"), "head")

    def weight(self, name, *shape, scale=1):
        self.shared[name] = scale * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, "f4")
        return name

    def linear(self, x, name):
        return self.g.MatMul(x, self.weight(name, WIDTH, WIDTH, scale=WIDTH**-0.5))

    def norm(self, x, name):
        return self.g.LayerNormalization(x, self.weight(f"{name}.norm", WIDTH))

    def split(self, x):
        return self.g.Transpose(self.g.Reshape(x, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])

    def attend(self, q, k, v, visible=None):
        g = self.g
        scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), SIZE**-0.5)
        y = g.MatMul(g.Softmax(g.Add(scores, g.Where(visible, 0.0, -1e30)) if visible else scores), v)
        return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    def get_angles(self):
        angles = np.arange(POSITIONS, dtype="f4")[:, None] * 100 ** -(np.arange(SIZE // 2, dtype="f4") / SIZE)
        self.shared |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        return "cos", "sin"

    def rotate(self, x):
        g = self.g
        cos, sin = (g.Unsqueeze(g.Gather(table, "position_ids"), [1]) for table in self.get_angles())
        low, high = g.Slice(x, [0], [SIZE // 2], [3]), g.Slice(x, [SIZE // 2], [SIZE], [3])
        turned = g.Mul(g.Concat(g.Neg(high), low, axis=3), g.Concat(sin, sin, axis=3))
        return g.Add(g.Mul(x, g.Concat(cos, cos, axis=3)), turned)

    def attend_to_self(self, x, layer, visible):
        g, past = self.g, [f"past.{layer}.key", f"past.{layer}.value"]
        q, k, v = (self.linear(x, f"{layer}.{part}") for part in "qkv")
        if self.form == "grouped":
            last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
            inputs = q, k, v, *past, last, g.Cast(self.total, to=TensorProto.INT32), *self.get_angles()
            y = g.GroupQueryAttention(*inputs, num_heads=HEADS, kv_num_heads=HEADS, do_rotary=1, domain="com.microsoft")
            self.presents += [f"{y}.key", f"{y}.value"]
            g.nodes[-1].output.extend(self.presents[-2:])
            return y
        k, v = self.rotate(self.split(k)), self.split(v)
        if self.takes_cache:
            k, v = g.Concat(past[0], k, axis=2), g.Concat(past[1], v, axis=2)
        self.presents += [k, v]
        return self.attend(self.rotate(self.split(q)), k, v, visible)

    def block(self, x, layer, visible):
        g = self.g
        x = g.Add(x, self.linear(self.attend_to_self(self.norm(x, f"{layer}.a"), layer, visible), f"{layer}.o"))
        if self.cross:
            q = self.split(self.linear(self.norm(x, f"{layer}.b"), f"{layer}.cross.q"))
            k, v = (self.split(self.linear(self.source, f"{layer}.cross.{part}")) for part in "kv")
            x = g.Add(x, self.linear(self.attend(q, k, v, self.shown), f"{layer}.cross.o"))
        return g.Add(x, self.linear(g.Tanh(self.linear(self.norm(x, f"{layer}.c"), f"{layer}.up")), f"{layer}.down"))

    def build(self):
        declare = helper.make_tensor_value_info
        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch", "sequence"]),
            declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
        ]
        if self.form != "grouped":
            inputs.append(declare("position_ids", TensorProto.INT64, ["batch", "sequence"]))
        if self.cross:
            inputs.append(declare("encoded", TensorProto.FLOAT, ["batch", "source", WIDTH]))
        if self.cross in SOURCE_KINDS:  # First, as in Optimum's T5.
            inputs.insert(0, declare("source_mask", TensorProto.INT64, ["batch", "source"]))
        if self.takes_cache:
            inputs += [declare(f"past.{name}", TensorProto.FLOAT, ["batch", HEADS, "past", SIZE]) for name in CACHE]
        results = {"logits": self.logits}
        if self.form != "plain":
            results |= {f"present.{name}": value for name, value in zip(CACHE, self.presents, strict=True)}
        nodes = self.g.nodes + [helper.make_node("Identity", [value], [name]) for name, value in results.items()]
        outputs = [declare(name, TensorProto.FLOAT, None) for name in results]
        return helper.make_graph(nodes, self.form, inputs, outputs, self.g.weights)


def write_decoder(path, form, **options):
    """`merged` is Optimum's: an If between `first` and `step`."""
    decoder = Decoder("step" if form == "merged" else form, **options)
    graph = decoder.build()
    if form == "merged":
        inputs = [*graph.input, helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
        branches = {"then_branch": graph, "else_branch": Decoder("first", **options).build()}
        for branch in branches.values():
            del branch.input[:]
        node = helper.make_node("If", ["use_cache_branch"], [output.name for output in graph.output], **branches)
        graph = helper.make_graph([node], "merged", inputs, graph.output)
    graph.initializer.extend(numpy_helper.from_array(w.astype("f4"), name) for name, w in decoder.shared.items())
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
