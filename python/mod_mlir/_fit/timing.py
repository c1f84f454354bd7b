"""Times of libraries that take turns, so that the machine's load falls on all alike."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .._model import Model
from .data import Batch
from .teacher import Teacher

K = TypeVar("K")


def time_in_turns(
    teacher: Teacher, loaders: Mapping[K, Callable[[], Model]], batches: Sequence[Batch], rounds: Iterable[object]
) -> dict[K, Tensor]:
    """The seconds that each takes for all the batches, in each round. Only one is in memory at a time."""
    # One thread's own time leaves out what other programs take from it.
    now = time.thread_time if teacher.has_one_thread else time.perf_counter
    first = {name: each if teacher.inputs[0].shape[0] > 0 else each[:1] for name, each in batches[0].items()}

    def measure(model: Model) -> float:
        model(**first)  # This maps the weights.
        start = now()
        for batch in batches:
            model(**batch)
        return now() - start

    seconds = torch.tensor([[measure(load()) for load in loaders.values()] for _ in rounds])
    return dict(zip(loaders, seconds.T, strict=True))
