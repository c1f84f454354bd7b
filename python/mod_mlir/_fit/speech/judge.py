"""How far an encoder moves the decoder's predictions of the dense model's text."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._model import Model
from ..._pretrained.repository import Repository
from ..._pretrained.sampling import Sampling
from ..._pretrained.speech import Decoder, listen
from ..share import Share
from .padding import Floats

OUTPUT = "last_hidden_state"


class Score(NamedTuple):
    flops: float
    taken: float
    """The share of the tokens."""
    loss: float
    """The mean KL divergence."""
    quality: Share
    """Of the texts' tokens, those at which both models find the same one likeliest."""


class _Clip(NamedTuple):
    features: Floats
    states: Floats
    prompt: list[int]
    text: list[int]


class Judge:
    def __init__(self, repository: Repository, decoder: Decoder, dense: Model, windows: Iterable[Floats]) -> None:
        self._decoder, self._sampling = decoder, Sampling(repository, {"do_sample": False})
        self._clips = [self._transcribe(features, listen(dense, features)[OUTPUT]) for features in windows]

    def _transcribe(self, features: Floats, states: Floats) -> _Clip:
        decoder, text = self._decoder, list[int]()
        prompt = decoder.make_prompt(states, decoder.find_language(None), decoder.find_task(None))
        decoder.write([states], prompt, self._sampling, lambda _, token: text.append(token))
        return _Clip(features, states, prompt, text)

    def _predict(self, clip: _Clip, states: Floats) -> Any:
        """Log-probabilities, for each token of the text."""
        logits = self._decoder.predict(states, [*clip.prompt, *clip.text[:-1]])[len(clip.prompt) - 1 :]
        shifted = logits - logits.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    def score(self, fitted: Model) -> Score:
        """It must count its FLOPs, and expose its rows."""
        flops, taken, divergences, agreements = [], [], [], []
        for clip in self._clips:
            outputs = listen(fitted, clip.features)
            dense, routed = self._predict(clip, clip.states), self._predict(clip, outputs[OUTPUT])
            flops.append(outputs["mod.flops"])
            taken.append((outputs["mod.rows.0"] >= 0).sum() / len(clip.states))
            divergences.append((np.exp(dense) * (dense - routed)).sum(1))
            agreements.append(dense.argmax(1) == routed.argmax(1))
        loss, same = float(np.concatenate(divergences).mean()), np.concatenate(agreements)
        return Score(
            float(np.mean(flops)), float(np.mean(taken)), loss, Share(float(same.mean()), len(same), len(same))
        )
