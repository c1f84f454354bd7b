"""The dense model's outputs. They are kept, so that it need not stay in memory beside its student."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._tools import Error
from .data import Batch, Data
from .objective import chunk
from .prompt.judge import count_copies
from .prompt.windows import Lengths, Windows
from .teacher import Teacher

Runner = Callable[[Batch], Mapping[str, Tensor]]

_MOST_RECUT, _MOST_BYTES = 4000, 2 << 30
# So many batches of the data come between two of another length.
_NATIVE_RUN = 4
_LEAST_COPYING_LENGTH, _COPYING_WINDOWS = 96, 8


class Lesson(NamedTuple):
    batch: Batch
    rows: Tensor
    """As the objective summarises them."""
    answers: Tensor
    surprises: Tensor
    is_native: bool
    """Whether it is the data as the user gave it."""


def find_surprises(teacher: Teacher, rows: Tensor, batch: Batch) -> Tensor:
    """Minus the log probability of each next token. Empty unless the model predicts its own input."""
    ids = [each for name, each in batch.items() if teacher.roles[name] == "tokens"]
    if not teacher.generates or len(ids) != 1 or ids[0].numel() != len(rows) or ids[0].max() >= rows.shape[1]:
        return torch.empty(0)
    sums = torch.cat([part.logsumexp(1) for (part,) in chunk(rows)])
    surprises = sums - rows.gather(1, ids[0].roll(-1, 1).reshape(-1, 1).long())[:, 0]
    return surprises.view(ids[0].shape)[:, :-1].flatten()


def teach(teacher: Teacher, dense: Runner, batches: Iterable[tuple[Batch, bool]]) -> list[Lesson]:
    """As many as fit in memory. Each batch comes with whether it is native."""
    objective, lessons, size = teacher.objective, [], 0
    for batch, is_native in batches:
        rows = objective.get_rows(dense(batch), batch)
        kept = objective.summarize(rows), objective.get_answers(rows), find_surprises(teacher, rows, batch)
        lessons.append(Lesson(batch, *kept, is_native))
        size += sum(each.nbytes for each in (*batch.values(), *kept))
        if size > _MOST_BYTES:
            break
    return lessons


def vary_length(teacher: Teacher, data: Data) -> dict[int, Data]:
    """The same text in shorter and in longer samples, as far as the model takes those."""
    typical = data.source.count_tokens(data.get_typical())
    lengths = (length for length in (typical // 2, min(3 * typical, teacher.longest)) if 4 <= length != typical)
    sources = {length: data.source.recut(data.samples[:_MOST_RECUT], length) for length in lengths}
    return {length: Data.shuffle(source, 0) for length, source in sources.items() if source}


def open_strings(teacher: Teacher, data: Data, seed: int) -> Iterator[tuple[Batch, Callable[[Tensor], Tensor]]]:
    """Endless prompts with strings to repeat, each with what marks the logits; or none, if the model cannot do so."""
    if not teacher.generates or any(port.shape[1:] != (-1,) for port in teacher.inputs):
        return
    length = min(data.source.lengths)
    if length < _LEAST_COPYING_LENGTH and data.source.recut(data.samples[:_MOST_RECUT], _LEAST_COPYING_LENGTH):
        length = _LEAST_COPYING_LENGTH
    with contextlib.suppress(Error):  # The samples are too short, or the outputs are no vocabulary.
        windows = Windows(teacher, data, Lengths(length), seed)
        teacher.release()
        while window := windows.draw(length, copies=True):
            yield window.batch, lambda rows, w=window: count_copies(rows[-len(w.following) :], w)  # type: ignore[misc]


def mix(teacher: Teacher, data: Data, seed: int) -> Iterator[tuple[Batch, bool]]:
    """Endless batches of the data, with some of other lengths and some with strings between them."""
    native, strings = data.repeat(seed), (batch for batch, _ in open_strings(teacher, data, seed))
    others = [each.repeat(seed) for each in vary_length(teacher, data).values()]
    for other in itertools.cycle(others or [iter(())]):
        yield from ((batch, True) for batch in itertools.islice(native, _NATIVE_RUN))
        yield from ((batch, False) for each in (other, strings) for batch in itertools.islice(each, 1))


class Copying:
    """Perplexity and the next token both hide a model that can no longer repeat its prompt."""

    def __init__(self, teacher: Teacher, data: Data, seed: int) -> None:
        self._objective = teacher.objective
        self._prompts = list(itertools.islice(open_strings(teacher, data, seed), _COPYING_WINDOWS))

    def measure(self, run: Runner) -> float | None:
        """The share of the strings' tokens that the model repeats."""
        marks = [mark(self._objective.get_rows(run(batch), batch)) for batch, mark in self._prompts]
        return float(torch.cat(marks).mean()) if marks else None
