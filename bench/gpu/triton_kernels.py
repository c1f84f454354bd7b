# mypy: disable-error-code="untyped-decorator"
"""Triton's matmuls and attentions in bf16, at their leanest: constant strides, and no bounds or masks in the loop."""

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    A_ROW: tl.constexpr,
    A_DEPTH: tl.constexpr,
    B_DEPTH: tl.constexpr,
    B_COLUMN: tl.constexpr,
) -> None:
    """The last four are strides."""
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    left = a + rows * A_ROW + tl.arange(0, STEP)[None, :] * A_DEPTH
    right = b + tl.arange(0, STEP)[:, None] * B_DEPTH + columns * B_COLUMN
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for _ in range(0, K, STEP):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += STEP * A_DEPTH
        right += STEP * B_DEPTH
    tl.store(c + rows * N + columns, total.to(tl.bfloat16))


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, D: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr
) -> None:
    tile = tl.program_id(1) * D + tl.arange(0, TILE)[:, None] * STRIDE + tl.arange(0, D)[None, :]
    own = tile + tl.program_id(0) * TILE * STRIDE
    queries, keys, values = tl.load(q + own), k + tile, v + tile
    largest = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    result = tl.zeros((TILE, D), tl.float32)
    factor = 1.44269504 * D**-0.5
    for _ in range(tl.program_id(0) + 1):
        scores = tl.dot(queries, tl.trans(tl.load(keys)))
        larger = tl.maximum(largest, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - larger[:, None])
        decay = tl.exp2(largest - larger)
        total = total * decay + tl.sum(weights, 1)
        result = tl.dot(weights.to(tl.bfloat16), tl.load(values), result * decay[:, None])
        largest = larger
        keys += TILE * STRIDE
        values += TILE * STRIDE
    tl.store(out + own, (result / total[:, None]).to(tl.bfloat16))


@triton.jit
def attention_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The gradients of the keys and the values."""
    columns = tl.program_id(1) * D + tl.arange(0, D)[None, :]
    own = (tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]) * STRIDE + columns
    span = tl.arange(0, SPAN)[:, None] * STRIDE + columns
    keys, values = tl.load(k + own), tl.load(v + own)
    query_span, gradient_span = q + span, g + span
    pairs = statistics.to(tl.pointer_type(tl.float32)) + 2 * tl.arange(0, SPAN)[None, :]
    of_keys = tl.zeros((TILE, D), tl.float32)
    of_values = tl.zeros((TILE, D), tl.float32)
    factor = 1.44269504 * D**-0.5
    for _ in range(tl.program_id(0) + 1):
        queries, gradients = tl.load(query_span), tl.load(gradient_span)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * factor - tl.load(pairs))
        of_scores = weights * (tl.dot(values, tl.trans(gradients)) - tl.load(pairs + 1))
        of_values = tl.dot(weights.to(tl.bfloat16), gradients, of_values)
        of_keys = tl.dot(of_scores.to(tl.bfloat16), queries, of_keys)
        query_span += SPAN * STRIDE
        gradient_span += SPAN * STRIDE
        pairs += 2 * SPAN
    tl.store(out + 2 * own, (of_keys * D**-0.5).to(tl.bfloat16))
    tl.store(out + 2 * own + 1, of_values.to(tl.bfloat16))


def compile_to_ptx(kernel: Any, stages: int, **constants: int) -> str:
    signature = {name: "constexpr" if name in constants else "*bf16" for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature) - len(constants))}
    source = ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": 4, "num_stages": stages}
    return str(triton.compile(source, target=GPUTarget("cuda", 80, 32), options=options).asm["ptx"])
