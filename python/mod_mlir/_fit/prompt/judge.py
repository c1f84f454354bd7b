"""How far what follows a prompt is from the dense model's."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import Batch
from ..teacher import Teacher, call, spell_pass
from .windows import Window

# A string that is not copied costs many nats, and would otherwise drown the text.
COPYING_WEIGHT = 0.2


class Verdict(NamedTuple):
    divergence: float
    """On text."""
    loss: float
    """With that on strings."""
    lost_copies: float
    """The share of the strings' tokens that the dense model repeats, less the share that this one does."""


def keep_following(teacher: Teacher, following: int) -> str:
    return spell_pass("mod-outputs", names=teacher.objective.outputs[0], last=following)


def count_copies(logits: Tensor, window: Window) -> Tensor:
    return (logits.argmax(1) == window.following)[window.copied].float()


class Tutor:
    """The dense model, for the tokens that follow."""

    def __init__(self, teacher: Teacher, following: int) -> None:
        self.objective = teacher.objective
        self._model = teacher.compile([keep_following(teacher, following)])

    def teach(self, window: Window) -> Tensor:
        (logits,) = call(self._model, window.batch).values()
        return logits[0].float()


class Judge:
    def __init__(self, tutor: Tutor, windows: Iterable[Window]) -> None:
        self._objective = tutor.objective
        self._lessons = [(window, tutor.teach(window)) for window in windows]

    def __call__(self, run: Callable[[Batch], Tensor]) -> Verdict:
        on_text: list[Tensor] = []
        on_strings: list[Tensor] = []
        lost: list[Tensor] = []
        for window, dense in self._lessons:
            with torch.no_grad():
                logits = run(window.batch)
            (on_text if window.copied is None else on_strings).append(self._objective.measure(logits, dense))
            if window.copied is not None:
                lost.append(count_copies(dense, window) - count_copies(logits, window))
        text, strings, copies = (float(torch.cat(each).mean()) for each in (on_text, on_strings, lost))
        return Verdict(text, text + COPYING_WEIGHT * strings, copies)
