"""What every pretrained model has."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from .._model import Model, compile
from .._tools import Error, PathLike

if TYPE_CHECKING:
    from .repository import Repository
    from .tasks import Task

Messages = Sequence[Mapping[str, Any]]
Audio = PathLike | NDArray[np.floating[Any]]

_SECONDS_BEFORE_PROGRESS = 2


class Setup(NamedTuple):
    target: str
    precision: str | None
    threads: int
    progress: bool


class Pretrained:
    """A compiled model with its tokenizer and settings. It has the methods that suit it, and the others say so."""

    methods: tuple[str, ...] = ()
    """Those that suit it, with the one that it was made for first."""

    def __init__(self, repository: "Repository", task: "Task", setup: Setup) -> None:
        self.name, self._repository, self._task, self._setup = repository.name, repository, task, setup
        self.tokenizer = repository.tokenizer

    def encode(
        self, texts: str | Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> NDArray[np.float32]:
        """A row for each text, or one vector for one string. A prompt, named by the repository or given, leads each."""
        raise self._lack("encode")

    def classify(self, texts: str | Iterable[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """The best `label` of each text or pair of texts, and its `score`."""
        raise self._lack("classify")

    def rank(self, query: str, passages: Iterable[str], *, top_k: int | None = None) -> list[dict[str, Any]]:
        """Each passage's place in `passages`, as `corpus_id`, and its `score`. The best is first."""
        raise self._lack("rank")

    @overload
    def generate(self, text: str, *, stream: Literal[False] = False, **settings: Any) -> str: ...
    @overload
    def generate(self, text: str, *, stream: Literal[True], **settings: Any) -> Iterator[str]: ...
    @overload
    def generate(self, text: list[str], *, stream: Literal[False] = False, **settings: Any) -> list[str]: ...
    def generate(self, text: str | list[str], *, stream: bool = False, **settings: Any) -> Any:
        """The new text, or its pieces as they come. `settings` have transformers' names, and override the model's."""
        return self._generate(text, stream, settings)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **settings: Any) -> str: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Any) -> Iterator[str]: ...
    def chat(self, messages: Messages, *, stream: bool = False, **settings: Any) -> Any:
        """The reply to a whole conversation, likewise. What it shares with the last one is not computed again."""
        return self._chat(messages, stream, settings)

    def transcribe(
        self,
        audio: Audio,
        *,
        sampling_rate: int | None = None,
        language: str | None = None,
        task: str | None = None,
        **settings: Any,
    ) -> str:
        """What is said in a file, or in samples at `sampling_rate`. `task="translate"` gives it in English."""
        raise self._lack("transcribe")

    def _generate(self, text: str | list[str], stream: bool, settings: Mapping[str, Any]) -> Any:
        raise self._lack("generate")

    def _chat(self, messages: Messages, stream: bool, settings: Mapping[str, Any]) -> Any:
        raise self._lack("chat")

    def _lack(self, method: str) -> Error:
        return Error(f"{self.name} is {self._task.value}, so it can {' and '.join(self.methods)}, but not {method}")

    def _find_onnx(self) -> list[Path]:
        from .tasks import find_onnx

        return find_onnx(self._repository, self._task, self._setup.progress)

    def _compile(self, file: Path, decode: bool = False) -> Model:
        target, precision, threads, _ = self._setup
        return compile(file, target, precision=precision, decode=decode, threads=threads)

    def _find_output(self, model: Model, *names: str) -> str:
        outputs = list(model.outputs)
        if not (found := [name for name in names if name in outputs]):
            raise Error(f"expected the ONNX of {self.name} to have the output '{names[0]}', got {outputs[:4]}")
        return found[0]

    def _track(self, total: int, unit: str) -> Any:
        """A progress bar, which short work never shows."""
        from tqdm import tqdm

        pace = {"delay": _SECONDS_BEFORE_PROGRESS, "mininterval": 0.2 if sys.stderr.isatty() else 15}
        return tqdm(total=total, unit=f" {unit}", disable=not self._setup.progress, leave=False, **pace)


def check_texts(texts: Iterable[Any], what: str = "text") -> list[str]:
    """A tokenizer's own complaint would not say which one is at fault."""
    listed = list(texts)
    for place, text in enumerate(listed):
        if not isinstance(text, str):
            raise Error(f"{what} {place}: expected a string, got {text!r:.40}")
        try:
            text.encode()
        except UnicodeError as error:
            raise Error(f"{what} {place} is not valid Unicode: {error}") from None
    return listed
