"""Models that read a text once: embeddings, classifiers and rerankers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._tools import Error
from .base import Pretrained, Setup, check_texts
from .batches import run_batches
from .modules import ACTIVATIONS, POOLINGS, Floats, Modules, find_activation
from .repository import Repository
from .tasks import Task

Sample = str | tuple[str, ...]

# Texts are tokenized, and sorted by length, in runs of this many.
_POOL = 4096


class _Encoder(Pretrained):
    outputs: tuple[str, ...]
    """The names under which exporters store what is wanted."""

    def __init__(self, repository: Repository, task: Task, setup: Setup) -> None:
        super().__init__(repository, task, setup)
        self._modules = Modules(repository, task)
        self._limit = self._modules.max_length
        (file,) = self._find_onnx()
        self._model = self._compile(file)
        self._output = self._find_output(self._model, *self.outputs)

    def _tokenize(self, samples: Sequence[Sample]) -> Any:
        if self._modules.lowers_case:
            samples = [each.lower() if isinstance(each, str) else tuple(map(str.lower, each)) for each in samples]
        return self.tokenizer(samples, truncation=bool(self._limit), max_length=self._limit, return_attention_mask=True)

    def _run(self, samples: Sequence[Sample], reduce: Callable[[Floats], Floats] = lambda row: row) -> Floats:
        """A row for each sample, of which there must be some."""
        # A decoder's classifier finds the last token by the configuration's padding.
        paddings = self._repository.config.get("pad_token_id"), self.tokenizer.pad_token_id, 0
        padding = next(each for each in paddings if each is not None and each >= 0)
        rows: list[Any] = [None] * len(samples)
        with self._track(len(samples), "texts") as bar:
            for start in range(0, len(samples), _POOL):
                tokenized = self._tokenize(samples[start : start + _POOL])
                if [] in tokenized["input_ids"]:
                    raise Error(f"text {start + tokenized['input_ids'].index([])} has no tokens")
                for i, result in run_batches(self._model, self._output, tokenized, padding):
                    rows[start + i] = reduce(result.astype(np.float32))
                    bar.update()
        return np.stack(rows)


class Embedder(_Encoder):
    methods = ("encode",)
    outputs = ("last_hidden_state", "token_embeddings")

    def encode(
        self, texts: str | Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Floats:
        if prompt is not None and prompt_name is not None:
            raise Error("expected only one of 'prompt' and 'prompt_name'")
        listed, modules = check_texts([texts] if isinstance(texts, str) else texts), self._modules
        prompt = modules.find_prompt(prompt_name) if prompt is None else prompt
        skipped = self._count_prompt(prompt) if prompt and not modules.pools_prompt else 0

        def pool(rows: Floats) -> Floats:
            first = min(skipped, len(rows) - 1)
            places = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            return np.concatenate([POOLINGS[mode](rows[first:], places) for mode in modules.poolings])

        # Without any text, one shows the width.
        vectors = self._run([prompt + text for text in listed or ["a"]], pool)[: len(listed)]
        for step in modules.steps:
            vectors = step(vectors)
        vectors = np.ascontiguousarray(vectors[:, : modules.settings.get("truncate_dim")])
        return vectors[0] if isinstance(texts, str) else vectors

    def _count_prompt(self, prompt: str) -> int:
        """Its tokens, with those that lead it, but not the one that would end it."""
        (ids,) = self._tokenize([prompt])["input_ids"]
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.all_special_ids)


def _softmax(logits: Floats) -> Any:
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


class Classifier(_Encoder):
    """It classifies as transformers' pipeline does, and ranks as sentence-transformers' CrossEncoder does."""

    outputs = ("logits",)

    def __init__(self, repository: Repository, task: Task, setup: Setup) -> None:
        super().__init__(repository, task, setup)
        # Releases of sentence-transformers have kept it in three places.
        self._activation: str | None = (
            self._modules.settings.get("activation_fn")
            or (repository.config.get("sentence_transformers") or {}).get("activation_fn")
            or repository.config.get("sbert_ce_default_activation_function")
        )
        is_reranker = self._activation and len(repository.config.get("id2label", ())) == 1
        self.methods = ("rank", "classify") if is_reranker else ("classify", "rank")

    def classify(self, texts: str | Iterable[str | tuple[str, str]]) -> list[dict[str, Any]]:
        listed: list[Any] = [texts] if isinstance(texts, str) else list(texts)
        if not listed:
            return []
        if all(isinstance(each, tuple | list) and len(each) == 2 for each in listed):
            listed = list(zip(*map(check_texts, zip(*listed, strict=True)), strict=True))
        else:
            check_texts(listed)
        logits, config = self._run(listed), self._repository.config
        if config.get("problem_type") == "regression":
            scores = logits
        elif config.get("problem_type") == "multi_label_classification" or logits.shape[1] == 1:
            scores = ACTIVATIONS["Sigmoid"](logits)
        else:
            scores = _softmax(logits)
        labels = config.get("id2label") or {}
        best = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        return [{"label": labels.get(str(i), f"LABEL_{i}"), "score": score} for i, score in best]

    def rank(self, query: str, passages: Iterable[str], *, top_k: int | None = None) -> list[dict[str, Any]]:
        if isinstance(passages, str):
            raise Error("expected a list of passages, got one string")
        if top_k is not None and top_k < 1:
            raise Error(f"expected 'top_k' to be at least 1, got {top_k}")
        query = self._modules.find_prompt(None) + check_texts([query], "query")[0]
        activate = find_activation(self._repository, self._activation or "torch.nn.Sigmoid")
        pairs = [(query, each) for each in check_texts(passages, "passage")]
        if not pairs:
            return []
        logits = self._run(pairs)
        if logits.shape[1] != 1:
            raise Error(f"{self.name} has {logits.shape[1]} labels, so it can classify; ranking needs a single score")
        scores = activate(logits)[:, 0]
        return [{"corpus_id": int(i), "score": float(scores[i])} for i in np.argsort(-scores, kind="stable")[:top_k]]
