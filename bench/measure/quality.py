"""The models that the fitting benchmarks use, their data, and how each is run and scored."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import mod_mlir
from runtimes.sessions import open_in_onnxruntime, open_in_openvino

Batch = dict[str, Tensor]
Runner = Callable[[Batch], Tensor]
BATCH, WINDOW = 32, 256


@dataclass(frozen=True)
class Task:
    model: str
    kind: str
    """classifier, reranker, embedder or language."""

    @property
    def name(self) -> str:
        return self.model.rpartition("/")[2]

    def load_test(self, data: Path, most: int, size: int = BATCH) -> list[Batch]:
        """At most `most` evenly spaced samples, sorted by length. A classifier's batches hold `labels` too."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        if self.kind == "language":
            lines = [line + "\n" for line in (data / "wikitext2_test.txt").read_text().split("\n") if line.strip()]
            ids = torch.tensor([token for row in tokenizer(lines, verbose=False)["input_ids"] for token in row])
            windows = torch.stack(_spread(ids.split(WINDOW)[:-1], most))
            return [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in windows.split(size)]
        if self.kind == "classifier":
            rows = [line.split("\t") for line in (data / "sst2_dev.tsv").read_text().splitlines()]
        else:
            rows = [[sentence] for sentence in read_sentences(data / "wikitext2_test.txt")]
        rows = sorted(_spread(rows, most), key=lambda row: len(tokenizer.tokenize(row[0])))
        batches = []
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            batch = dict(tokenizer([row[0] for row in part], padding=True, truncation=True, return_tensors="pt"))
            if self.kind == "classifier":
                batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
                batch["labels"] = torch.tensor([int(row[1]) for row in part])
            batches.append(batch)
        return batches


TASKS = {
    "distilbert": Task("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classifier"),
    "reranker": Task("cross-encoder/ms-marco-MiniLM-L6-v2", "reranker"),
    "minilm": Task("Xenova/all-MiniLM-L6-v2", "embedder"),
    "minilm12": Task("sentence-transformers/all-MiniLM-L12-v2", "embedder"),
    "distilgpt2": Task("distilbert/distilgpt2", "language"),
    "gpt2": Task("openai-community/gpt2", "language"),
}


def read_sentences(path: Path) -> list[str]:
    """Of at least four words, without headings."""
    lines = [line for line in path.read_text().split("\n") if not line.strip().startswith("=")]
    return [each.strip() for line in lines for each in re.split(r"(?<= \.) ", line) if len(each.split()) >= 4]


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def as_runner(model: mod_mlir.Model) -> Runner:
    return lambda batch: torch.from_numpy(next(iter(model(**batch).values())))


def in_mod_mlir(path: Path, threads: int, precision: str | None = None) -> Runner:
    return as_runner(mod_mlir.compile(path, precision=precision, threads=threads))


def in_onnxruntime(path: Path, threads: int) -> Runner:
    session = open_in_onnxruntime(path, threads)
    return lambda batch: torch.from_numpy(session.run(None, {name: each.numpy() for name, each in batch.items()})[0])


def in_openvino(path: Path, threads: int, precision: str) -> Runner:
    request = open_in_openvino(path, threads, precision)
    infer = partial(request.infer, share_inputs=True, share_outputs=True)
    return lambda batch: torch.from_numpy(infer({name: each.numpy() for name, each in batch.items()})[0])


def warm_up(runner: Runner, batch: Batch) -> Runner:
    runner({name: each[:1] for name, each in batch.items() if name != "labels"})
    return runner


@dataclass
class Outcome:
    """Its lists have an element for each sample."""

    kind: str
    qualities: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    seconds: float = 0

    @property
    def quality(self) -> float:
        """Accuracy in percent, cosine or perplexity."""
        mean = torch.tensor(self.qualities, dtype=torch.float64).mean()
        return float({"classifier": 100 * mean, "embedder": mean, "language": mean.exp()}[self.kind])

    def show_quality(self) -> str:
        return format(self.quality, ".4f" if self.kind == "embedder" else ".2f")

    def show_divergence(self) -> str:
        return f"{sum(self.divergences) / len(self.divergences):.4f}" if self.divergences else ""

    def add(self, batch: Batch, output: Tensor, dense: Tensor) -> None:
        for i, (got, expected) in enumerate(zip(output, dense, strict=True)):
            if self.kind == "embedder":
                real = batch["attention_mask"][i] == 1
                self.qualities.append(float(torch.cosine_similarity(got[real].mean(0), expected[real].mean(0), 0)))
                continue
            got, expected = got.log_softmax(-1), expected.log_softmax(-1)
            self.divergences.append(float((expected.exp() * (expected - got)).sum(-1).mean()))
            if self.kind == "classifier":
                self.qualities.append(float(got.argmax() == batch["labels"][i]))
            else:
                self.qualities.append(float(torch.nn.functional.nll_loss(got[:-1], batch["input_ids"][i, 1:])))


def score(task: Task, runners: Mapping[str, Runner], batches: Sequence[Batch]) -> dict[str, Outcome]:
    """The runners take turns on each batch. The first is the dense model."""
    outcomes: dict[str, Outcome] = defaultdict(lambda: Outcome(task.kind))
    for batch in batches:
        inputs, dense = {name: each for name, each in batch.items() if name != "labels"}, None
        for name, run in runners.items():
            time.sleep(0.05)  # The last runner's threads stop spinning.
            start = time.perf_counter()
            output = run(inputs)
            outcomes[name].seconds += time.perf_counter() - start
            dense = output if dense is None else dense
            outcomes[name].add(batch, output, dense)
    return outcomes
