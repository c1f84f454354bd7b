"""Attention and its gradients alone, as IR and in NumPy."""

from dataclasses import dataclass

import numpy as np
from emulated import draw, round_to

# Negating an operand stores it in the products' type, so that it is copied asynchronously if it is aligned.
MODEL = """
!q = tensor<?x?x4x{0}xf32, #nn.dims<B, S, 4, {0}>>
!k = tensor<?x?x{2}x{0}xf32, #nn.dims<B, T, {2}, {0}>>
!v = tensor<?x?x{2}x{1}xf32, #nn.dims<B, T, {2}, {1}>>
!y = tensor<?x?x4x{1}xf32, #nn.dims<B, S, 4, {1}>>
!sums = tensor<?x?x4x1xf32, #nn.dims<B, S, 4, 1>>
!factors = tensor<?x4x?x?xf32, #nn.dims<B, 4, S, T>>
!mask = tensor<?x1x?x?xi1, #nn.dims<B, 1, S, T>>
!one = tensor<1x1x1x1xf32>
func.func @main(%minus_q: !q, %minus_k: !k, %minus_v: !v, %minus_g: !y, %deltas: !sums, %mask: !mask,
                %factors: !factors) -> (!y, !q, !k, !v) {{
  %q = nn.map neg %minus_q : (!q) -> !q
  %k = nn.map neg %minus_k : (!k) -> !k
  %v = nn.map neg %minus_v : (!v) -> !v
  %g = nn.map neg %minus_g : (!y) -> !y
  %one = nn.constant dense<1.0> : !one
  %y, %sums = nn.attention_forward %q, %k, %v, %{3}, %mask {{{4}}} : (!q, !k, !v, !{3}, !mask) -> (!y, !sums)
  %dq, %dk, %dv = nn.attention_backward %q, %k, %v, %g, %sums, %deltas, %{3}, %mask {{{4}}}
      : (!q, !k, !v, !y, !sums, !sums, !{3}, !mask) -> (!q, !k, !v)
  return %y, %dq, %dk, %dv : !y, !q, !k, !v
}}
"""


def attend(q, k, v, g, mask, factors, scale, cap, precision):
    """The deltas, the result, and the gradients of the queries, keys and values."""
    members = q.shape[2] // k.shape[2]
    q, k, v, g = (x.swapaxes(1, 2) for x in (q, k.repeat(members, 2), v.repeat(members, 2), g))
    scores = q @ k.swapaxes(2, 3) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    weights = np.exp(scores) * mask
    weights /= weights.sum(-1, keepdims=True).clip(1e-30)
    y = weights * factors @ v
    deltas = (g * y).sum(-1, keepdims=True)
    ds = weights * (g @ v.swapaxes(2, 3) * factors - deltas) * (1 - (scores / cap) ** 2 if cap else 1)
    ds, kept = (round_to(x.astype("f4"), precision) for x in (ds, weights * factors))
    of_keys = (ds.swapaxes(2, 3) @ q * scale, kept.swapaxes(2, 3) @ g)
    sums = (x.reshape(len(x), -1, members, *x.shape[2:]).sum(2) for x in of_keys)
    return [x.swapaxes(1, 2).astype("f4") for x in (deltas, y, ds @ k * scale, *sums)]


@dataclass(frozen=True)
class Attention:
    """It has four heads."""

    key_size: int
    value_size: int
    groups: int
    drops: bool = False
    cap: float = 0

    def write(self, path):
        attributes = f"scale = {self.key_size**-0.5:.9f} : f32"
        attributes += f", softcap = {self.cap:.1f} : f32" if self.cap else ""
        factors = "factors" if self.drops else "one"
        path.write_text(MODEL.format(self.key_size, self.value_size, self.groups, factors, attributes))
        return path

    def draw(self, queries, keys, precision, is_masked=True):
        """The inputs of two sequences, and the outputs to expect."""
        random = np.random.default_rng(queries)
        q, g = (draw(2, 2, queries, 4, size)[i] for i, size in enumerate([self.key_size, self.value_size]))
        k, v = (draw(2, 2, keys, self.groups, x.shape[3])[i] for i, x in enumerate([q, g]))
        factors = np.where(random.random((2, 4, queries, keys)) < 0.2, 0, 1.25).astype("f4")
        # One sequence has hidden, visible and mixed tiles. The other has a query and tiles that see nothing.
        mask = np.stack([np.tri(queries, keys, 1, dtype=bool), random.random((queries, keys)) < 0.5])[:, None]
        mask[1, 0, 0] = mask[1, 0, 64:128] = mask[1, 0, :, 64:128] = False
        mask |= not is_masked
        rounded = (round_to(-x, precision) for x in (q, k, v, g))
        deltas, *outputs = attend(
            *rounded, mask, factors if self.drops else 1, self.key_size**-0.5, self.cap, precision
        )
        feed = {f"input_{i}": x for i, x in enumerate([q, k, v, g, deltas, mask, factors])}
        return feed, {f"output_{i}": x for i, x in enumerate(outputs)}
