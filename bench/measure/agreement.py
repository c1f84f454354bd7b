"""How close two f32 results must be."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

TOLERANCE = 2e-4
Feed = dict[str, NDArray[Any]]


def find_error(got: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference, as a share of the largest expected element."""
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def find_model_error(model: Any, session: Any, feed: Feed) -> float:
    """That of a compiled model's first output, over real tokens, beside ONNX Runtime's."""
    first = session.get_outputs()[0].name
    got, (expected,) = model(**feed)[first], session.run([first], feed)
    masks = [feed[name] for name in ("attention_mask", "decoder_attention_mask") if name in feed]
    real = next((mask == 1 for mask in masks if mask.shape == got.shape[:2]), ...)
    return find_error(got[real], expected[real])
