"""Batches of texts of about one length."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model import Model

Tokenized = Mapping[str, Sequence[Sequence[int]]]
"""What a tokenizer gives: for each input, a row for each text."""

# Enough for products to run at full speed, and few enough for activations to stay in the processor's cache.
_BATCH_TOKENS = 1024


def _group(lengths: Sequence[int], can_pad: bool) -> Iterator[list[int]]:
    """The longest come first, so that the workspace is allocated once."""
    group: list[int] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        width = lengths[group[0] if group else i]
        if group and ((len(group) + 1) * width > _BATCH_TOKENS or (lengths[i] != width and not can_pad)):
            yield group
            group = []
        group.append(i)
    if group:
        yield group


def _pad(rows: Sequence[Sequence[int]], value: int) -> NDArray[np.int64]:
    padded = np.full((len(rows), max(map(len, rows))), value)
    for place, row in zip(padded, rows, strict=True):
        place[: len(row)] = row
    return padded


def run_batches(model: Model, output: str, tokenized: Tokenized, padding: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each text's place and its output, in any order. An output for each token has only the real ones."""
    fillers = {name: padding if name == "input_ids" else 0 for name in model.inputs if name in tokenized}
    lengths = [len(row) for row in tokenized["input_ids"]]
    for group in _group(lengths, can_pad="attention_mask" in fillers):
        padded = {name: _pad([tokenized[name][i] for i in group], filler) for name, filler in fillers.items()}
        results = model(**{name: each.astype(model.inputs[name].dtype) for name, each in padded.items()})[output]
        for i, result in zip(group, results, strict=True):
            yield i, result[: lengths[i]] if result.ndim == 2 else result
