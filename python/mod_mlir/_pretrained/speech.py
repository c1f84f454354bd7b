"""Whisper."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._model import Model, OnToken
from .._tools import Error
from . import audio as sound
from .base import Audio, Pretrained, Setup
from .replies import Reply, feeding
from .repository import Repository
from .sampling import Sampling, read_settings
from .tasks import Task

# A step reads the weights once for so many windows of a long recording.
_BATCH = 8


class Decoder:
    """With the tokens that tell it what to do."""

    def __init__(self, repository: Repository, model: Model) -> None:
        self._name, self._model, self._settings = repository.name, model, read_settings(repository)
        if "no_timestamps_token_id" not in self._settings:
            raise Error(f"{self._name} lacks Whisper's generation_config.json, with its 'no_timestamps_token_id'")
        self._positions: int = repository.config["max_target_positions"]
        self._start: int = self._settings["decoder_start_token_id"]
        self._languages: dict[str, int] = self._settings.get("lang_to_id") or {}
        """Empty for a model that knows only English."""
        self._tasks: dict[str, int] = self._settings.get("task_to_id") or {}
        # Older repositories state the language and the task only as tokens, by their places.
        self._forced: dict[int, int | None] = dict(self._settings.get("forced_decoder_ids") or ())

    def find_language(self, name: str | None) -> int | None:
        """Its token, or None if it is to be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if not (name := name or self._settings.get("language")):
            return self._forced.get(1)
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().strip("<|>"))
        if f"<|{code}|>" not in (self._languages or ["<|en|>"]):
            raise Error(f"{self._name} does not know the language '{name}'; expected a code or a name, such as 'en'")
        return self._languages.get(f"<|{code}|>")

    def find_task(self, name: str | None) -> int | None:
        if not (name := name or self._settings.get("task")):
            return self._forced.get(2) or self._tasks.get("transcribe")
        if name not in (tasks := self._tasks or ["transcribe"]):
            raise Error(f"{self._name} does not know the task '{name}'; expected {' or '.join(tasks)}")
        return self._tasks.get(name)

    def predict(self, states: Any, tokens: Sequence[int]) -> Any:
        """The logits after each token."""
        self._model.reset()
        return self._model.append(input_ids=np.array([tokens], np.int64), encoder_hidden_states=states[None])["logits"][
            0
        ]

    def make_prompt(self, states: Any, language: int | None, task: int | None) -> list[int]:
        """Without a language, it is the one that the decoder hears in these states."""
        if self._languages and language is None:
            language = max(self._languages.values(), key=self.predict(states, [self._start])[0].__getitem__)
        chosen = [each for each in (language, task) if self._languages and each is not None]
        return [self._start, *chosen, self._settings["no_timestamps_token_id"]]

    def write(self, states: list[Any], prompt: list[int], sampling: Sampling, on_token: OnToken) -> None:
        """States that it has just seen keep their keys and values."""
        room = self._positions - len(prompt)
        count = min(sampling.count_new_tokens(len(prompt), room), room)
        source = {"encoder_hidden_states": states}
        sampling.run(self._model, [prompt] * len(states), count, on_token, reuse=True, source=source)


def listen(encoder: Model, features: sound.Samples) -> dict[str, Any]:
    """The outputs for one window."""
    outputs = encoder(input_features=features[None].astype(encoder.inputs["input_features"].dtype))
    return {name: each[0] if each.ndim else each for name, each in outputs.items()}


class Transcriber(Pretrained):
    methods = ("transcribe",)

    def __init__(self, repository: Repository, task: Task, setup: Setup) -> None:
        super().__init__(repository, task, setup)
        self.tokenizer.clean_up_tokenization_spaces = False  # transformers ignores it for Whisper, with a warning.
        self._extractor = repository.load("AutoFeatureExtractor", "feature extractor")
        encoder, decoder = self._find_onnx()
        self._encoder, self._decoder = self._compile(encoder), Decoder(repository, self._compile(decoder, decode=True))
        self._output = self._find_output(self._encoder, "last_hidden_state")
        self._lock = threading.Lock()

    def transcribe(
        self,
        audio: Audio,
        *,
        sampling_rate: int | None = None,
        language: str | None = None,
        task: str | None = None,
        **settings: Any,
    ) -> str:
        sampling, rate = Sampling(self._repository, settings), self._extractor.sampling_rate
        asked = self._decoder.find_language(language), self._decoder.find_task(task)
        if isinstance(audio, str | os.PathLike):
            samples = sound.read_file(audio, rate)
        else:
            samples = sound.read_array(audio, rate if sampling_rate is None else sampling_rate, rate)
        pieces, size = sound.cut_at_pauses(samples, self._extractor), 1 if sampling.is_stepwise else _BATCH
        replies, prompt = [Reply(self.tokenizer, sampling) for _ in pieces], None
        with self._lock, self._track(len(pieces), "windows") as bar:
            for start in range(0, len(pieces), size):
                windows = (sound.make_features(piece, self._extractor) for piece in pieces[start : start + size])
                states = [listen(self._encoder, features)[self._output] for features in windows]
                prompt = prompt or self._decoder.make_prompt(states[0], *asked)
                self._decoder.write(states, prompt, sampling, feeding(replies[start : start + size]))
                bar.update(len(states))
        return "".join(reply.text for reply in replies).strip()
