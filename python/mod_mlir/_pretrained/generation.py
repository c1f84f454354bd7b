"""Models that write text: language models, which may chat, and encoder-decoders such as T5 and BART."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

from .._model import OnToken
from .._tools import Error
from .base import Messages, Pretrained, Setup, check_texts
from .batches import run_batches
from .replies import Reply, feeding, stream_reply
from .repository import Repository, summarize
from .sampling import Sampling
from .tasks import Task

# The most new tokens, where neither the repository nor the caller says. A base model may never stop by itself.
_USUAL_TEXT, _USUAL_REPLY = 256, 1024
# A step reads the weights once for so many sequences.
_BATCH = 16


class Generator(Pretrained):
    def __init__(self, repository: Repository, task: Task, setup: Setup) -> None:
        super().__init__(repository, task, setup)
        *encoder, decoder = self._find_onnx()
        self._encoder = self._compile(encoder[0]) if encoder else None
        self._decoder = self._compile(decoder, decode=True)
        self.methods = ("generate", "chat") if self.tokenizer.chat_template and not encoder else ("generate",)
        config = repository.config
        # T5's n_positions is only the length that it was trained on.
        self._positions = config.get("max_position_embeddings") or (None if encoder else config.get("n_positions"))
        self._lock = threading.Lock()

    def _generate(self, text: str | list[str], stream: bool, settings: Mapping[str, Any]) -> Any:
        sampling, texts = Sampling(self._repository, settings), check_texts([text] if isinstance(text, str) else text)
        prompts = [self._check(self.tokenizer(each, verbose=False)["input_ids"], sampling) for each in texts]
        replies = [Reply(self.tokenizer, sampling, () if self._encoder else prompt) for prompt in prompts]
        if stream:
            if not isinstance(text, str):
                raise Error("expected one text to stream, got a list")
            return stream_reply(replies[0], functools.partial(self._continue, prompts, sampling, _USUAL_TEXT, False))
        with self._track(len(texts), "texts") as bar:
            for group in self._group(prompts, sampling):
                chosen = [replies[i] for i in group]
                self._continue([prompts[i] for i in group], sampling, _USUAL_TEXT, False, feeding(chosen))
                bar.update(len(group))
        return replies[0].text if isinstance(text, str) else [reply.text for reply in replies]

    def _chat(self, messages: Messages, stream: bool, settings: Mapping[str, Any]) -> Any:
        if "chat" not in self.methods:
            raise Error(f"{self.name} has no chat template, so it can generate, but not chat")
        sampling = Sampling(self._repository, settings)
        prompt, reply = self._check(self._apply_template(messages), sampling), Reply(self.tokenizer, sampling)
        run = functools.partial(self._continue, [prompt], sampling, _USUAL_REPLY, True)
        if stream:
            return stream_reply(reply, run)
        run(feeding([reply]))
        return reply.text

    def _apply_template(self, messages: Messages) -> list[int]:
        """transformers runs it in Jinja's sandbox."""
        is_list = isinstance(messages, list | tuple) and all(isinstance(each, Mapping) for each in messages)
        if (
            not is_list
            or not messages
            or not all("role" in m and m.keys() & {"content", "tool_calls"} for m in messages)
        ):
            raise Error(f"expected a list of messages, each with a 'role' and a 'content', got {messages!r:.80}")
        try:
            text = self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Error(f"cannot apply the chat template of {self.name}: {summarize(error)}") from None
        return list(
            self.tokenizer(check_texts([text], "chat")[0], add_special_tokens=False, verbose=False)["input_ids"]
        )

    def _check(self, prompt: list[int], sampling: Sampling) -> list[int]:
        if not prompt and sampling.get("bos_token_id") is None:
            raise Error(f"the text is empty, and {self.name} has no token to begin with")
        if self._positions and len(prompt) > self._positions:
            raise Error(f"the text has {len(prompt):,} tokens, and {self.name} takes at most {self._positions:,}")
        return prompt or [sampling.get("bos_token_id")]

    def _count_new_tokens(self, length: int, sampling: Sampling, usual: int) -> int:
        """The last of them is never fed, so it needs no position."""
        count = sampling.count_new_tokens(length, usual)
        return min(count, self._positions + 1 - length) if self._positions else count

    def _group(self, prompts: list[list[int]], sampling: Sampling) -> list[list[int]]:
        """Those of a batch may have equally many new tokens."""
        size, alike = 1 if sampling.is_stepwise else _BATCH, dict[int, list[int]]()
        for i in sorted(range(len(prompts)), key=lambda i: -len(prompts[i])):
            count = 0 if self._encoder else self._count_new_tokens(len(prompts[i]), sampling, _USUAL_TEXT)
            alike.setdefault(count, []).append(i)
        return [each[start : start + size] for each in alike.values() for start in range(0, len(each), size)]

    def _continue(self, prompts: list[list[int]], sampling: Sampling, usual: int, reuse: bool, take: OnToken) -> None:
        source = None
        if self._encoder:
            source = {"encoder_hidden_states": self._encode(prompts)}
            start = sampling.get("decoder_start_token_id", self._repository.config.get("decoder_start_token_id"))
            prompts = [self._check([] if start is None else [start], sampling)] * len(prompts)
        count = self._count_new_tokens(len(prompts[0]), sampling, usual)
        if (first := sampling.get("forced_bos_token_id")) is not None and self._encoder and count:
            prompts, count = [[*prompt, first] for prompt in prompts], count - 1
            for sequence in range(len(prompts)):
                take(sequence, first)
        with self._lock:
            sampling.run(self._decoder, prompts, count, take, reuse=reuse, source=source)

    def _encode(self, prompts: list[list[int]]) -> list[Any]:
        assert self._encoder
        tokenized = {"input_ids": prompts, "attention_mask": [[1] * len(prompt) for prompt in prompts]}
        output = self._find_output(self._encoder, "last_hidden_state")
        states = dict(run_batches(self._encoder, output, tokenized, self.tokenizer.pad_token_id or 0))
        return [states[i] for i in range(len(prompts))]
