"""How tokens are chosen: a repository's settings for generation, and a caller's, under transformers' names."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._model import Model, OnToken
from .._tools import Error
from .repository import Repository


class _Kind(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and 0 <= int(value) < 2**63


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


_COUNT = _Kind("an integer of at least 0", _is_count)
_TOKENS = _Kind("token ids", lambda value: all(map(_is_count, _listed(value))))
_SHARE = _Kind("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
_FOLLOWED = {
    **dict.fromkeys(("max_new_tokens", "max_length", "min_new_tokens", "min_length", "no_repeat_ngram_size"), _COUNT),
    **dict.fromkeys(("top_k", "seed", "bos_token_id", "decoder_start_token_id", "forced_bos_token_id"), _COUNT),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"), _TOKENS),
    **dict.fromkeys(("top_p", "min_p"), _SHARE),
    "do_sample": _Kind("True or False", lambda value: isinstance(value, bool)),
    "temperature": _Kind("a number of at least 0", lambda x: _is_number(x) and 0 <= x < math.inf),
    "repetition_penalty": _Kind("a number above 0", lambda x: _is_number(x) and 0 < x < math.inf),
    "stop_strings": _Kind("strings", lambda value: all(isinstance(each, str) and each for each in _listed(value))),
}
# Each with the value that changes nothing. The second lot matters only to sampling.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "dola_layers", "max_time")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "token_healing", "return_timestamps")),
    **dict.fromkeys(("condition_on_prev_tokens", "no_speech_threshold", "logprob_threshold")),
    "compression_ratio_threshold": None,
}
_REFUSED_IN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_ASKING_TO_SAMPLE = ("temperature", "top_k", "top_p", "min_p")
_USUAL_TOP_K = 50


def read_settings(repository: Repository) -> dict[str, Any]:
    """Older repositories keep them in the model's configuration."""
    return dict(repository.read("generation_config.json") or repository.config)


class Sampling:
    def __init__(self, repository: Repository, given: Mapping[str, Any]) -> None:
        for name in given.keys() - {*_FOLLOWED, *_REFUSED, *_REFUSED_IN_SAMPLING}:
            raise Error(f"there is no setting '{name}'; expected one of {', '.join(sorted(_FOLLOWED))}")
        self._values = values = read_settings(repository)
        if any(given.get(name) for name in _ASKING_TO_SAMPLE):
            values["do_sample"] = True
        self._is_length_given = given.get("max_length") is not None
        if self._is_length_given:
            values.pop("max_new_tokens", None)
        values |= given
        for name, (expected, accepts) in _FOLLOWED.items():
            if values.get(name) is not None and not accepts(values[name]):
                raise Error(f"setting '{name}': expected {expected}, got {values[name]!r:.40}")
        self._temperature = self.get("temperature", 1) if values.get("do_sample") else 0
        for name, neutral in (_REFUSED | (_REFUSED_IN_SAMPLING if self._temperature else {})).items():
            if values.get(name) and values[name] != neutral:
                whose = "the setting" if name in given else f"{repository.name}'s setting"
                raise Error(
                    f"{whose} {name}={values[name]!r:.40} is not supported; give {name}={neutral} to go without"
                )
        self.stop_strings: list[str] = _listed(values.get("stop_strings"))
        self.stop_tokens: list[int] = _listed(self.get("eos_token_id", repository.tokenizer.eos_token_id))
        self.is_stepwise = bool(
            self.get("no_repeat_ngram_size") or self.get("min_new_tokens") or self.get("min_length")
        )
        """Whether the tokens that are ruled out change as a sequence grows, so that it must run alone."""

    def get(self, name: str, default: Any = None) -> Any:
        return default if self._values.get(name) is None else self._values[name]

    def count_new_tokens(self, length: int, usual: int) -> int:
        """The most that may follow a prompt of `length`. An end that is forced takes the last one's place."""
        left = self.get("max_length", 0) - length
        count: int = self.get("max_new_tokens", left if left > 0 or self._is_length_given else usual)
        return max(count - bool(_listed(self.get("forced_eos_token_id"))), 0)

    def run(self, model: Model, prompts: Sequence[list[int]], count: int, on_token: OnToken, **options: Any) -> None:
        """Hands at most `count` new tokens of each prompt to `on_token`. `options` go to `Model.generate`."""
        options |= {
            "temperature": self._temperature,
            "repetition_penalty": self.get("repetition_penalty", 1),
            "seed": self.get("seed", secrets.randbits(62)),
            "stop_tokens": self.stop_tokens,
            "suppress_tokens": _listed(self.get("suppress_tokens")),
            "begin_suppress_tokens": _listed(self.get("begin_suppress_tokens")),
        }
        if self._temperature:
            options |= {"top_k": self.get("top_k", _USUAL_TOP_K), "min_p": self.get("min_p", 0)}
            options["top_p"] = max(self.get("top_p", 1), 1e-9)  # Here 0 keeps one token, and there it is off.
        if self.is_stepwise:
            (prompt,) = prompts
            self._run_stepwise(model, list(prompt), count, on_token, options)
        elif count:
            model.generate(prompts, count, on_token=on_token, **options)

    def _run_stepwise(self, model: Model, tokens: list[int], count: int, on_token: OnToken, options: Any) -> None:
        least = len(tokens) + self.get("min_new_tokens") if self.get("min_new_tokens") else self.get("min_length", 0)
        suppressed = options.pop("suppress_tokens")
        for _ in range(count):
            banned = [*suppressed, *self._find_repeats(tokens), *(self.stop_tokens if len(tokens) < least else ())]
            tokens.append(int(model.generate([tokens], 1, suppress_tokens=banned, **options)[0][-1]))
            if on_token(0, tokens[-1]) or tokens[-1] in self.stop_tokens:
                return
            options |= {"reuse": True, "source": None, "begin_suppress_tokens": (), "seed": options["seed"] + 1}

    def _find_repeats(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete an n-gram which has occurred."""
        if not (size := self.get("no_repeat_ngram_size")):
            return []
        ending = tokens[len(tokens) - size + 1 :]
        return [tokens[i + size - 1] for i in range(len(tokens) - size + 1) if tokens[i : i + size - 1] == ending]
