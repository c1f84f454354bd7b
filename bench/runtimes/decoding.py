"""The runtimes that decode. Each holds the first `prompt` of `ids`; a call feeds the others one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import mod_mlir
from models.shapes import HEAD_SIZE, Shape
from models.torch_blocks import rotate
from runtimes.quantizers import WEIGHTS_PER_SCALE
from runtimes.sessions import compile_in_torch

Array = NDArray[Any]


def split_steps(ids: Array, prompt: int) -> list[tuple[Array, Array]]:
    """The tokens and positions of the prompt, and of each step."""
    positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    spans = [slice(prompt), *(slice(t, t + 1) for t in range(prompt, ids.shape[1]))]
    return [(ids[:, span].copy(), positions[:, span].copy()) for span in spans]


def make_feeds(shape: Shape, ids: Array, prompt: int) -> list[dict[str, Array]]:
    return [
        {"input_ids": tokens} | ({} if shape.is_llama else {"position_ids": positions})
        for tokens, positions in split_steps(ids, prompt)
    ]


class InModMlir:
    def __init__(self, model: mod_mlir.Model, shape: Shape, ids: Array, prompt: int) -> None:
        self.model, self.shape, self.batch, self.prompt = model, shape, len(ids), prompt
        feeds = make_feeds(shape, ids, prompt)
        first, *self.steps = (feed | {"attention_mask": np.ones_like(feed["input_ids"])} for feed in feeds)
        model.reset()
        model.append(sequences=None, last=0, **first)

    def rewind(self) -> None:
        for sequence in range(self.batch):
            self.model.rewind(self.prompt, sequence)

    def __call__(self) -> Array:
        for feed in self.steps:
            outputs = self.model.append(sequences=None, last=1, **feed)
        return outputs["logits"]

    def count_bytes(self, weight_bytes: float = 4, key_bytes: int = 4) -> tuple[float, int]:
        """After a call: the weights and cache that a step must read on average, and the cache that tokens fill."""
        shape, steps = self.shape, len(self.steps)
        takers = np.ones((shape.layers, self.batch, self.prompt + steps), int)
        for sequence in range(self.batch):
            for block, positions in self.model.get_taken(sequence).items():
                takers[int(block), sequence] = np.isin(np.arange(takers.shape[2]), positions)
        weights = takers[..., self.prompt :].any(1).sum() / steps * shape.block_weights + shape.head_weights
        keys = (takers.cumsum(2) * takers)[..., self.prompt :].sum() / steps
        entry = shape.cache_entry_bytes * key_bytes // 4
        return float(weights * weight_bytes + keys * entry), int(takers.sum()) * entry


class InOnnxRuntime:
    """Past and present share their memory."""

    def __init__(self, session: Any, shape: Shape, ids: Array, prompt: int) -> None:
        self.session, self.binding = session, session.io_binding()
        self.caches = []
        for port in session.get_inputs():
            if port.name.startswith("past."):
                zeros = np.zeros((len(ids), shape.kv_heads, ids.shape[1], HEAD_SIZE), "f4")
                cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
                self.binding.bind_ortvalue_input(port.name, cache)
                self.binding.bind_ortvalue_output(port.name.replace("past", "present"), cache)
                self.caches.append(cache)
        first, *self.steps = (
            feed | {"attention_mask": np.ones((len(ids), end), np.int64)}
            for end, feed in enumerate(make_feeds(shape, ids, prompt), prompt)
        )
        self.binding.bind_output("logits")
        self.run(first)
        self.logits = np.empty((len(ids), 1, shape.vocabulary), "f4")
        self.binding.bind_output("logits", "cpu", 0, np.float32, self.logits.shape, self.logits.ctypes.data)

    def run(self, feed: dict[str, Array]) -> None:
        for name, array in feed.items():
            self.binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self.binding)

    def __call__(self) -> Array:
        for feed in self.steps:
            self.run(feed)
        return self.logits


class TorchDecoder(nn.Module):  # type: ignore[misc]
    """Runs the nodes of `random_decoders` in PyTorch. Subclasses keep the cache."""

    def __init__(self, path: Path, shape: Shape) -> None:
        super().__init__()
        graph, self.shape = onnx.load(path).graph, shape
        self.weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
        nodes = [(node.op_type, list(node.input), node.output[0]) for node in graph.node]
        self.nodes = nodes[[op for op, *_ in nodes].index("Gather") :]
        self.weights |= {names[1]: self.weights[names[1]].T.contiguous() for op, names, _ in nodes if op == "MatMul"}

    def run(self, ids: Tensor, positions: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        shape, layer, functions = self.shape, 0, nn.functional
        values = self.weights | {"input_ids": ids, "position_ids": positions}
        ops: dict[str, Callable[..., Tensor]] = {
            "Add": torch.add,
            "Gather": lambda table, rows: functions.embedding(rows, table),
            "Gelu": lambda x: functions.gelu(x, approximate="tanh"),
            "LayerNormalization": lambda x, scale, bias: functions.layer_norm(x, [shape.width], scale, bias),
            "MatMul": functions.linear,
            "Mul": torch.mul,
            "Sigmoid": torch.sigmoid,
            "SimplifiedLayerNormalization": lambda x, scale: scale * (x * (x.pow(2).mean(-1, True) + 1e-5).rsqrt()),
        }
        angles: list[Tensor] = []
        for op, names, result in self.nodes:
            if op in ops:
                values[result] = ops[op](*(values[name] for name in names))
                continue
            parts = values[names[0]].split([HEAD_SIZE * n for n in (shape.heads, shape.kv_heads, shape.kv_heads)], 2)
            q, k, v = (part.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for part in parts)
            if shape.is_llama:
                angles = angles or [values[name].repeat(1, 2)[positions][:, None] for name in names[-2:]]
                q, k = rotate(q, *angles), rotate(k, *angles)
            values[result], layer = attend(layer, q, k, v).transpose(1, 2).flatten(2), layer + 1
        return values["logits"]


class GrowingCacheDecoder(TorchDecoder):
    """In the form that OpenVINO fuses into attention over a cache of its own."""

    def forward(self, ids: Tensor, positions: Tensor, beams: Tensor, *pasts: Tensor) -> tuple[Tensor, ...]:
        presents, shape, total = [], self.shape, pasts[0].shape[2] + ids.shape[1]
        mask = torch.where(torch.arange(total) <= positions[:, None, :, None], 0.0, -1e30)

        def attend(layer: int, q: Tensor, *new: Tensor) -> Tensor:
            both = [torch.cat([pasts[2 * layer + i].index_select(0, beams), each], 2) for i, each in enumerate(new)]
            presents.extend(both)
            if (repeats := shape.heads // shape.kv_heads) > 1:
                batch, _, length, _ = both[0].shape
                both = [each[:, :, None].expand(batch, shape.kv_heads, repeats, length, HEAD_SIZE) for each in both]
                both = [each.reshape(batch, shape.heads, length, HEAD_SIZE) for each in both]
            return nn.functional.scaled_dot_product_attention(q, *both, mask)

        return self.run(ids, positions, attend), *presents


def convert_to_openvino(path: Path, shape: Shape) -> Any:
    """A stateful model."""
    import openvino
    from openvino import opset13 as ops
    from openvino import passes

    tokens, count = torch.arange(3).repeat(2, 1), 2 * shape.layers
    example = (
        tokens,
        tokens + 5,
        torch.arange(2).int(),
        *(torch.zeros(2, shape.kv_heads, 5, HEAD_SIZE) for _ in range(count)),
    )
    sizes = [[-1, -1], [-1, -1], [-1], *[[-1, shape.kv_heads, -1, HEAD_SIZE]] * count]
    free, axes = torch.export.Dim.DYNAMIC, [(0, 1), (0, 1), (0,), *[(0, 2)] * count]
    dynamic = [dict.fromkeys(each, free) for each in axes]
    exported = torch.export.export(
        GrowingCacheDecoder(path, shape), example, dynamic_shapes=(*dynamic[:3], (*dynamic[3:],))
    )
    model = openvino.convert_model(exported, input=sizes)
    manager = passes.Manager()
    manager.register_pass(passes.MakeStateful([*zip(model.get_parameters()[3:], model.results[1:], strict=True)]))
    manager.run_passes(model)
    batch = ops.gather(ops.shape_of(model.input(0)), [0], 0)
    empty = ops.concat([batch, ops.constant(np.array([shape.kv_heads, 0, HEAD_SIZE]))], 0)
    for op in model.get_ops():
        if op.get_type_name() == "ReadValue":
            op.set_arguments([ops.broadcast(np.float32(0), empty)])
    model.validate_nodes_and_infer_types()
    return model


def compress_in_openvino(model: Any, precision: str) -> Any:
    import nncf

    modes = nncf.CompressWeightsMode
    four = {"mode": modes.INT4_SYM, "group_size": WEIGHTS_PER_SCALE, "all_layers": True}
    return nncf.compress_weights(model, **({"mode": modes.INT8_ASYM} if precision == "int8" else four))


class InOpenVino:
    def __init__(self, request: Any, ids: Array, prompt: int) -> None:
        self.request, beams = request, np.arange(len(ids), dtype="i4")
        self.first, *self.steps = ([*step, beams] for step in split_steps(ids, prompt))

    def rewind(self) -> None:
        self.request.reset_state()
        self.request.infer(self.first, share_inputs=True, share_outputs=True)

    def __call__(self) -> Any:
        for feed in self.steps:
            outputs = self.request.infer(feed, share_inputs=True, share_outputs=True)
        return outputs[0]


class FixedCacheDecoder(TorchDecoder):
    """Every step has the same shapes."""

    def forward(self, ids: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        mask = torch.arange(caches[0].shape[2]) <= positions[:, None, :, None]

        def attend(layer: int, q: Tensor, *new: Tensor) -> Tensor:
            both = [caches[2 * layer + i].index_copy_(2, positions[0], each) for i, each in enumerate(new)]
            return nn.functional.scaled_dot_product_attention(q, *both, mask, enable_gqa=True)

        return self.run(ids, positions, attend)


class InTorch:
    def __init__(self, model: FixedCacheDecoder, shape: Shape, ids: Array, prompt: int) -> None:
        self.caches = [torch.zeros(len(ids), shape.kv_heads, ids.shape[1], HEAD_SIZE) for _ in range(2 * shape.layers)]
        tokens, positions = torch.tensor(ids), torch.arange(ids.shape[1]).repeat(len(ids), 1)
        model(tokens[:, :prompt], positions[:, :prompt], self.caches)
        self.steps = [(tokens[:, [t]], positions[:, [t]]) for t in range(prompt, ids.shape[1])]
        self.compiled = compile_in_torch(model)

    def __call__(self) -> Any:
        for step in self.steps:
            logits = self.compiled(*step, self.caches)
        return logits.numpy()
