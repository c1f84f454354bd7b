"""A compiled model, with the sequences that it decodes."""

import ctypes
import functools
import itertools
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._controls import CONTROLS
from ._device import DeviceArray
from ._library import Input, Runner, Shapes, _as_contiguous, _get_type, _view
from ._session import Launch
from ._tools import Error, PathLike, compile_to_cache, spell

Tokens = NDArray[np.int64]
OnToken = Callable[[int, int], bool | None]

_Handler = ctypes.CFUNCTYPE(c_int32, c_void_p, c_int32, c_int64)


class _Sampling(ctypes.Structure):
    _fields_ = (
        ("max_new_tokens", c_int64),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("seed", c_uint64),
        ("stop_tokens", POINTER(c_int64)),
        ("stop_count", c_size_t),
    )


class _Filters(ctypes.Structure):
    _fields_ = (
        ("repetition_penalty", c_float),
        ("min_p", c_float),
        ("suppress_tokens", POINTER(c_int64)),
        ("begin_suppress_tokens", POINTER(c_int64)),
        ("suppress_count", c_size_t),
        ("begin_suppress_count", c_size_t),
    )


def _fit(kind: Any, name: str, value: int) -> Any:
    """ctypes would wrap it around."""
    if kind(value).value != value:
        raise Error(f"{name} {value} is out of range")
    return kind(value)


def _list_tokens(name: str, tokens: Iterable[int]) -> ctypes.Array[c_int64]:
    fitted = [_fit(c_int64, name, token) for token in tokens]
    return (c_int64 * len(fitted))(*fitted)


def _read_tokens(value: Any, rank: int) -> Tokens:
    array = _as_contiguous(value)
    array = array if isinstance(array, np.ndarray) else array.numpy()
    if array.ndim != rank or (array.size and array.dtype.kind not in "iu"):
        raise Error(f"expected prompts of token ids, one to a row or to a list, got {array.dtype}{list(array.shape)}")
    return array.astype(np.int64)


@contextmanager
def _deferring(errors: list[BaseException]) -> Iterator[None]:
    """Raises the first of `errors` at the end. Ctrl-C joins them, since ctypes drops what a callback raises."""
    is_ours = threading.current_thread() is threading.main_thread()
    is_ours = is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, lambda *_: errors.append(KeyboardInterrupt()))
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if errors:
            raise errors[0]


class Model(Runner):
    """A library with one session. Calls from several threads take turns.

    If it was compiled to decode, it also holds any number of sequences, which are numbered from 0 and begin empty.
    """

    def generate(
        self,
        prompts: Input | Sequence[Input],
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 0,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
        on_token: OnToken | None = None,
        min_p: float = 0,
        repetition_penalty: float = 1,
        suppress_tokens: Iterable[int] = (),
        begin_suppress_tokens: Iterable[int] = (),
        source: Mapping[str, Any] | None = None,
        reuse: bool = False,
    ) -> Any:
        """Returns each of the unpadded prompts with its continuation.

        A list of prompts gives a list. A matrix gives a matrix, in which a row that ends early repeats its last token.
        A temperature of 0 is greedy, and a `top_k` or `top_p` of 0 is off. `on_token(sequence, token)` gets each token
        as it is chosen, and ends that sequence by returning True.

        `source` has the inputs that cross-attention reads, each with a row for each prompt. Every sequence is forgotten
        first, unless `reuse` has it keep its source and the tokens with which its prompt begins.
        """
        if isinstance(prompts, Sequence):
            rows = [_read_tokens(prompt, 1) for prompt in prompts]
        else:
            rows = list(_read_tokens(prompts, 2))
        if not rows:
            raise Error("expected at least one prompt")
        stops = _list_tokens("stop token", stop_tokens)
        sampling = _Sampling(
            _fit(c_int64, "max_new_tokens", max_new_tokens),
            temperature,
            _fit(c_int32, "top_k", top_k),
            top_p,
            secrets.randbits(63) if seed is None else _fit(c_uint64, "seed", seed),
            stops,
            len(stops),
        )
        if not repetition_penalty > 0:
            raise Error(f"expected a repetition_penalty above 0, got {repetition_penalty}")
        never, not_first = (_list_tokens("suppressed token", each) for each in (suppress_tokens, begin_suppress_tokens))
        filters = _Filters(repetition_penalty, min_p, never, not_first, len(never), len(not_first))
        with self._hold():
            if not (source or reuse or min_p or repetition_penalty != 1 or len(never) or len(not_first)):
                made = self._sample(self._api.mod_session_generate, rows, on_token, sampling)
            else:
                self._prepare(len(rows), source or {}, reuse)
                made = self._sample(self._api.mod_session_continue, rows, on_token, sampling, filters)
        joined = [np.concatenate([row, np.array(new, np.int64)]) for row, new in zip(rows, made, strict=True)]
        if isinstance(prompts, Sequence):
            return joined
        longest = max(map(len, joined))
        return np.stack([np.pad(row, (0, longest - len(row)), "edge") for row in joined])

    def _prepare(self, count: int, source: Mapping[str, Any], reuse: bool) -> None:
        if not hasattr(self._api, "mod_session_continue"):
            raise Error("the library is too old for these options of generate; compile it again")
        names = [name for name, port in self.inputs.items() if port.is_source]
        source = {name: rows.numpy() if isinstance(rows, DeviceArray) else rows for name, rows in source.items()}
        for name, rows in source.items():
            if name not in names:
                raise Error(f"expected a source of the inputs {names}, got '{name}'")
            if len(rows) != count:
                raise Error(f"source '{name}': expected a row for each of {count} prompts, got {len(rows)}")
        if not reuse:
            self._api.mod_session_reset(self._session)
        for i in range(count if source else 0):
            own = {name: rows[i] if hasattr(rows[i], "shape") else np.asarray(rows[i]) for name, rows in source.items()}
            arrays = self._read_inputs({name: row[None] for name, row in own.items()}, decodes=True)
            self._check(self._api.mod_session_set_source(self._session, i, _view(arrays, self._inputs)))

    def _sample(
        self, function: Any, rows: list[Tokens], on_token: OnToken | None, *options: ctypes.Structure
    ) -> list[list[int]]:
        made: list[list[int]] = [[] for _ in rows]
        errors: list[BaseException] = []

        def take(context: object, sequence: int, token: int) -> bool:
            made[sequence].append(token)
            try:
                return bool(errors) or (on_token is not None and bool(on_token(sequence, token)))
            except BaseException as error:
                errors.append(error)
                return True

        count, handler = len(rows), _Handler(take)
        prompts = (c_void_p * count)(*(row.ctypes.data for row in rows)), (c_size_t * count)(*map(len, rows))
        with _deferring(errors):
            self._check(function(self._session, *prompts, c_size_t(count), *map(byref, options), handler, None))
        return made

    def append(
        self, /, *, sequences: Sequence[int] | None = None, last: int | None = None, **inputs: Input
    ) -> dict[str, NDArray[Any]]:
        """Feeds each row of the inputs to one of `sequences`, by default 0, 1 and so on.

        Returns the outputs for the `last` new tokens, by default all of them. Only those are computed. A mask,
        positions and token types may be left out, and so may a source that the sequences have.
        """
        with self._hold():
            return self._append(sequences, last, inputs)

    def profile_append(self, /, *, sequences: Sequence[int] | None = None, **inputs: Input) -> list[Launch]:
        """Appends, for the last token's outputs, and returns the launches in order."""
        with self._hold(), self._profiling():
            self._append(sequences, 1, inputs)
            return self._read_profile()

    def _append(self, sequences: Sequence[int] | None, last: int | None, inputs: dict[str, Input]) -> dict[str, Any]:
        arrays = self._read_inputs(inputs, decodes=True)
        shapes = [
            array.shape
            for array, port in zip(arrays, self.inputs.values(), strict=True)
            if array is not None and port.shape[1:2] == (-1,) and not port.is_source
        ]
        # The library names an input of the wrong rank.
        batch, length = (*(shapes[0] if shapes else ()), 1, 1)[:2]
        if sequences is not None and len(sequences) != batch:
            raise Error(f"expected a sequence for each of {batch} rows, got {len(sequences)}")
        if last is not None and not 0 <= last <= length:
            raise Error(f"expected 'last' to be from 0 to {length}, got {last}")
        numbers = None if sequences is None else (c_int32 * batch)(*(_fit(c_int32, "sequence", n) for n in sequences))
        wanted = length if last is None else last
        outputs = {
            port.name: np.empty((batch, wanted, *(max(size, 0) for size in port.shape[2:])), _get_type(port))
            for port in self._outputs
        }
        views = _view(arrays, self._inputs), _view(list(outputs.values()), self._outputs)
        self._check(self._api.mod_session_append(self._session, numbers, *views))
        return outputs

    def rewind(self, length: int, sequence: int = 0) -> None:
        """Forgets all but the first `length` tokens of a sequence."""
        arguments = _fit(c_int32, "sequence", sequence), _fit(c_int64, "length", length)
        with self._hold():
            self._check(self._api.mod_session_rewind(self._session, *arguments))

    def reset(self) -> None:
        """Forgets every sequence, and frees the caches."""
        with self._hold():
            self._api.mod_session_reset(self._session)

    def get_length(self, sequence: int = 0) -> int:
        """How many tokens a sequence has been fed."""
        with self._lock:
            self._api.mod_session_length.restype = c_int64
            return int(self._api.mod_session_length(self._session, _fit(c_int32, "sequence", sequence)))

    def get_taken(self, sequence: int = 0) -> dict[str, list[int]]:
        """The positions that each router has selected. "3" is `mod.router.3`."""
        api, number, count, taken = self._api, _fit(c_int32, "sequence", sequence), c_size_t(), {}
        with self._lock:
            api.mod_model_router.restype, api.mod_session_taken.restype = c_char_p, POINTER(c_int64)
            for router in map(c_size_t, itertools.count()):
                if (label := api.mod_model_router(self._model, router)) is None:
                    break
                first = api.mod_session_taken(self._session, number, router, byref(count))
                taken[label.decode()] = first[: count.value]
        return taken

    @property
    def cache_bytes(self) -> int:
        """The memory that holds all sequences' keys and values, with its room to grow."""
        with self._lock:
            self._api.mod_session_cache_bytes.restype = c_size_t
            return int(self._api.mod_session_cache_bytes(self._session))


def load(path: PathLike, threads: int = 0) -> Model:
    """Loads the library `path`, with its weights beside it. 0 threads means one per core that it may use."""
    return Model(path, threads)


def compile(
    source: PathLike,
    target: str = "cpu",
    *,
    cpu: str | None = None,
    precision: str | None = None,
    decode: bool = False,
    controls: bool = False,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    threads: int = 0,
) -> Model:
    """Compiles an .onnx or .mlir file with these flags of mod-compile, unless the cache has it, and loads it.

    `controls` runs `--mod-add-controls` first, for `Model.set_controls`. A call whose sizes the library refuses
    compiles an .onnx file again for just those, unless it has changed.
    """
    passes = "mod-add-controls" if controls else None

    def build(file: PathLike, given: Shapes, decode: bool) -> Model:
        flags = (f"--shape={name}={spell(shape)}" for name, shape in given if name != CONTROLS)
        path = compile_to_cache(file, *flags, target=target, cpu=cpu, precision=precision, decode=decode, passes=passes)
        return Model(path, threads)

    model = build(source, tuple((shapes or {}).items()), decode)
    file = Path(os.fsdecode(source)).absolute()
    written = file.stat().st_mtime_ns

    @functools.lru_cache(maxsize=8)
    def specialise(given: Shapes) -> Model | None:
        try:
            return build(file, given, decode=False) if file.stat().st_mtime_ns == written else None
        except (Error, OSError):
            return None

    model._specialise = specialise
    return model
