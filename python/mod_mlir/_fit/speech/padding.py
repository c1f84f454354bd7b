"""Regressions on the first block's input: which tokens are padding, and what the last block makes of them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]

# The convolutions let a token hear so many frames on either side of its own.
_REACH = 2
# In Whisper's features, 10 dB.
_AUDIBLE = 0.25
# Taking padding only costs time, and skipping sound loses words. With a weaker ridge, unheard voices were skipped.
_WEIGHT_OF_SOUND, _PADDING_TAKEN = 20, 0.03
_NEWTON_STEPS, _ROUTER_RIDGE, _UPDATE_RIDGE = 10, 1e-3, 1e-4
_TOKENS_OF_EACH_KIND = 192


def _extend(rows: Floats) -> Floats:
    """As a router reads them, and a 1 for its bias."""
    return np.pad(rows / np.sqrt(np.square(rows).mean(1, keepdims=True)), ((0, 0), (0, 1)), constant_values=1)


def _label(features: Floats, tokens: int) -> tuple[Floats, Floats]:
    """The tokens that are surely sound, and those that hear nothing but the features' floor, as padding does."""
    stride, levels = features.shape[1] // tokens, features.max(0) - features.min()
    heard = np.lib.stride_tricks.sliding_window_view(np.pad(levels, _REACH), 2 * _REACH + 1).max(1)
    return np.flatnonzero(levels[::stride] > _AUDIBLE), np.flatnonzero(heard[::stride] == 0)


def fit_router(windows: Iterable[tuple[Floats, Floats]], seed: int) -> Floats:
    """A logistic regression, from features and their tokens' inputs. The bias follows the weights."""
    draw, sound, padding = np.random.default_rng(seed), list[Floats](), list[Floats]()
    for features, inputs in windows:
        for rows, places in zip((sound, padding), _label(features, len(inputs)), strict=True):
            rows.append(_extend(inputs[draw.permutation(places)[:_TOKENS_OF_EACH_KIND]]))
    x = np.concatenate(sound + padding)
    is_sound = np.arange(len(x)) < sum(map(len, sound))
    weights, router = np.where(is_sound, _WEIGHT_OF_SOUND, 1) / len(x), np.zeros(x.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = np.exp(-np.logaddexp(0, -(x @ router.astype(x.dtype))))
        scaled = x * np.sqrt(weights * chances * (1 - chances)).astype(x.dtype)[:, None]
        gradient = (weights * (chances - is_sound)).astype(x.dtype) @ x + _ROUTER_RIDGE * router
        router -= np.linalg.solve(scaled.T @ scaled + _ROUTER_RIDGE * np.eye(len(router)), gradient)
    router[-1] -= np.quantile(x[~is_sound] @ router, 1 - _PADDING_TAKEN)
    return router


def fit_update(windows: Iterable[tuple[Floats, Floats]], router: Floats, rank: int) -> tuple[Floats, Floats]:
    """`down` and `up` of a reduced-rank regression, from the inputs of the skipped tokens to what the blocks add."""
    gram, cross = np.zeros((2, len(router) - 1, len(router) - 1))
    for inputs, outputs in windows:
        skipped = _extend(inputs) @ router <= 0
        gram += inputs[skipped].T @ inputs[skipped]
        cross += inputs[skipped].T @ (outputs - inputs)[skipped]
    full = np.linalg.solve(gram + _UPDATE_RIDGE * (gram.diagonal().mean() + 1) * np.eye(len(gram)), cross)
    axes = np.linalg.eigh(full.T @ gram @ full).eigenvectors[:, -rank:]
    return full @ axes, axes.T
