"""New tokens as text, whole or in pieces."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._model import OnToken
from .sampling import Sampling

# A token's spelling can depend on the ones before it, as its leading space does.
_CONTEXT = 8
# Cleaning up spaces, as in " n't", can change so many characters once another follows.
_UNSETTLED = 3


class Reply:
    """It ends before a stop token or a stop string."""

    def __init__(self, tokenizer: Any, sampling: Sampling, context: Sequence[int] = ()) -> None:
        self._tokenizer, self._sampling, self._tokens = tokenizer, sampling, list(context[-_CONTEXT:])
        self._start = len(self._decode())

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._tokens, skip_special_tokens=True))

    def _cut(self) -> tuple[str, bool]:
        text = self._decode()[self._start :]
        ends = [text.index(stop) for stop in self._sampling.stop_strings if stop in text]
        return text[: min(ends, default=None)], bool(ends)

    def add(self, token: int) -> bool:
        """Returns whether that was the end."""
        if token in self._sampling.stop_tokens:
            return True
        self._tokens.append(token)
        return bool(self._sampling.stop_strings) and self._cut()[1]

    @property
    def text(self) -> str:
        return self._cut()[0]

    @property
    def settled(self) -> str:
        """The text that no later token can change: not a part of a character, nor what may begin a stop string."""
        text = self.text.rstrip("\ufffd")
        if self._tokenizer.clean_up_tokenization_spaces:
            text = text[:-_UNSETTLED]
        begun = (n for stop in self._sampling.stop_strings for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]


def feeding(replies: Sequence[Reply]) -> OnToken:
    return lambda sequence, token: replies[sequence].add(token)


def stream_reply(reply: Reply, run: Callable[[OnToken], None]) -> Iterator[str]:
    """`run(on_token)` has a thread, which never waits for the reader, and stops once the reader is gone."""
    texts: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    is_closed = threading.Event()

    def take(_: int, token: int) -> bool:
        has_ended = reply.add(token)
        texts.put(reply.settled)
        return has_ended or is_closed.is_set()

    def work() -> None:
        try:
            run(take)
            texts.put(reply.text)
            texts.put(None)
        except BaseException as error:
            texts.put(error)

    threading.Thread(target=work, daemon=True).start()
    sent = 0
    try:
        while (text := texts.get()) is not None:
            if isinstance(text, BaseException):
                raise text
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
    finally:
        is_closed.set()
