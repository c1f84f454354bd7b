"""Windows of text, each a prompt and the tokens that follow it; and the same with strings to copy."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tools import Error
from ..data import Batch, Data
from ..teacher import Teacher

_SHORTEST, _STRINGS, _STRING_TOKENS = 48, 3, 20
# So many of a string's tokens say which string it is.
_CUE = 2


@dataclass(frozen=True)
class Lengths:
    longest: int
    """Of a window."""

    def __post_init__(self) -> None:
        if self.longest < _SHORTEST:
            raise Error(f"option '--route': prompt needs samples of at least {_SHORTEST} tokens, got {self.longest}")

    @property
    def short(self) -> int:
        """A window that is quick to run. With the usual lengths, its prompt has 200 tokens."""
        return min(200 + self.following, self.longest)

    @property
    def middle(self) -> int:
        return (self.short + self.longest) // 2

    @property
    def following(self) -> int:
        return min(64, self.longest // 4)

    @property
    def kept(self) -> int:
        """The end of the prompt, which takes every unit. So few rows cost little more than reading the weights."""
        return min(32, self.longest // 8)


class Window(NamedTuple):
    batch: Batch
    """One sequence."""
    following: Tensor
    """The tokens to predict. The last of them is not in the batch."""
    copied: Tensor | None
    """Which of them the prompt gives away, if they are strings from it."""

    @property
    def length(self) -> int:
        return int(next(iter(self.batch.values())).shape[1])

    @property
    def prompt(self) -> int:
        """How many tokens come before those to predict."""
        return self.length - len(self.following) + 1


class Windows:
    def __init__(self, teacher: Teacher, data: Data, lengths: Lengths, seed: int) -> None:
        logits = next(port for port in teacher.dense._outputs if port.name == teacher.objective.outputs[0])
        self._predicted = logits.shape[-1]
        self._data, self._lengths, self._draw = data, lengths, random.Random(seed)
        self._tokens = next(port.name for port in teacher.inputs if teacher.roles[port.name] == "tokens")
        self._streams: dict[int, Iterator[Batch]] = {}
        self._vocabulary = data.source.collate(data.samples[:64])[self._tokens].unique().tolist()

    def count(self, length: int) -> int:
        """How many windows of that length there are before they repeat."""
        return len(self._cut(length).samples)

    def _cut(self, length: int) -> Data:
        source = self._data.source.recut(self._data.samples, length)
        return Data.shuffle(source, self._draw.getrandbits(31)) if source else self._data

    def draw(self, length: int, copies: bool = False) -> Window:
        if length not in self._streams:
            data = self._cut(length)
            self._streams[length] = (data.source.collate([each]) for each in itertools.cycle(data.samples))
        batch = {name: each[:, :length].clone() for name, each in next(self._streams[length]).items()}
        ids = batch[self._tokens][0]
        copied = self._plant_strings(ids) if copies else None
        if ids.max() >= self._predicted:
            raise Error(f"{self._data.source.name} has the token {ids.max()}, but the model predicts {self._predicted}")
        fed = {name: each[:, :-1].contiguous() for name, each in batch.items()}
        return Window(fed, ids[-self._lengths.following :].long(), copied)

    def mix(self, *lengths: int) -> Iterator[Window]:
        """Endless pairs of windows, one of text and one with strings, of each length in turn."""
        return (self.draw(length, copies) for length in itertools.cycle(lengths) for copies in (False, True))

    def sample(self, *lengths: int) -> Iterator[Batch]:
        """Endless batches to regress on. Every other one is half strings, whose keys text alone does not teach."""
        for length in itertools.cycle(lengths):
            yield self.draw(length).batch
            yield self.scramble(length)[0]

    def scramble(self, length: int) -> tuple[Batch, Tensor]:
        """Text in which every other run of tokens is random, and which those are."""
        batch = self.draw(length).batch
        ids = batch[self._tokens][0]
        is_random = torch.arange(len(ids)) // _STRING_TOKENS % 2 == 1
        ids[is_random] = torch.tensor(self._draw.choices(self._vocabulary, k=int(is_random.sum())), dtype=ids.dtype)
        return batch, is_random

    def _plant_strings(self, ids: Tensor) -> Tensor:
        """Writes random strings into the prompt's first half, and again, in another order, after the prompt."""
        following = self._lengths.following
        size = min(_STRING_TOKENS, following // _STRINGS)
        places = max((len(ids) - following) // 2 // _STRINGS, size)
        strings = torch.tensor(self._draw.choices(self._vocabulary, k=_STRINGS * size)).view(_STRINGS, size)
        for number, string in enumerate(strings):
            start = 1 + number * places + self._draw.randint(0, places - size)
            ids[start : start + size] = string
        ids[-following:][: strings.numel()] = strings[self._draw.sample(range(_STRINGS), _STRINGS)].flatten()
        offsets = torch.arange(following)
        return (offsets < strings.numel()) & (offsets % size >= _CUE)
