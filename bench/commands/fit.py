"""Fits pretrained models with mod-fit, and scores and times the results on data that the fit never saw."""

import argparse
import itertools
import json
import random
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import mod_mlir
from measure.quality import BATCH, TASKS, WINDOW, Runner, Task, in_mod_mlir, read_sentences
from measure.queries import CANDIDATES, make_queries
from models.folders import open_folder
from models.hub import fetch

Sample = list[tuple[str, ...]]
"""The texts or pairs that have one answer between them."""

BUDGETS: dict[str, dict[str, float]] = {
    "distilbert": {"speed_up": 1.75},
    "reranker": {"speed_up": 1.65},
    "minilm12": {"speed_up": 1.55},
    "minilm": {},
    "distilgpt2": {"quality": 0.8},
}
# How many samples are scored.
COUNTS = {"classifier": 872, "reranker": 300, "embedder": 700, "language": 200}


def read_samples(task: Task, data: Path, is_test: bool) -> list[Sample]:
    if task.kind == "classifier":
        lines = (data / ("sst2_dev.tsv" if is_test else "sst2_train.tsv")).read_text().splitlines()
        return [[(line.split("\t")[0],)] for line in lines]
    path = data / ("wikitext2_test.txt" if is_test else "wikitext2_valid.txt")
    if task.kind == "reranker":
        return [list(each) for each in make_queries(read_sentences(path), 2400)]
    texts = read_sentences(path) if task.kind == "embedder" else filter(str.strip, path.read_text().split("\n"))
    samples: list[Sample] = [[(each,)] for each in dict.fromkeys(texts)]
    return random.Random(0).sample(samples, len(samples))


def encode(task: Task, samples: Sequence[Sample]) -> list[dict[str, list[int]]]:
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(task.model), list(itertools.chain(*samples))
    if task.kind == "language":
        ids = [token for (line,) in rows for token in tokenizer(line + "\n", verbose=False)["input_ids"]]
        starts = range(0, min(len(ids) - WINDOW, 24 * WINDOW), WINDOW)
        return [{"input_ids": ids[i : i + WINDOW], "attention_mask": [1] * WINDOW} for i in starts]
    names = [each["name"] for each in mod_mlir.describe(fetch(task.model))["inputs"]]
    found = (tokenizer(*row, truncation=True, max_length=WINDOW, return_token_type_ids=True) for row in rows)
    return [{name: each[name] for name in names} for each in found]


def run_all(
    task: Task, runners: Mapping[str, Runner], samples: Sequence[Sample], threads: int
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Each runner's answers and seconds. They take turns on length-sorted batches."""
    rows, now = encode(task, samples), time.thread_time if threads == 1 else time.perf_counter
    order = torch.tensor([len(row["input_ids"]) for row in rows]).argsort()
    outputs: dict[str, list[Tensor]] = {key: [] for key in runners}
    seconds = dict.fromkeys(runners, 0.0)
    for number, part in enumerate(order.split(2 if task.kind == "language" else BATCH)):
        pad = torch.nn.utils.rnn.pad_sequence
        batch = {name: pad([torch.tensor(rows[i][name]) for i in part], batch_first=True) for name in rows[0]}
        for key, run in runners.items():
            if not number:
                run(batch)
            start = now()
            output = run(batch)
            seconds[key] += now() - start
            if task.kind == "embedder":
                output = torch.nn.functional.normalize((output * batch["attention_mask"][..., None]).sum(1))
            outputs[key].append(output.argmax(-1) if task.kind in ("classifier", "language") else output)
    return {key: find_answers(task, torch.cat(each)[order.argsort()]) for key, each in outputs.items()}, seconds


def find_answers(task: Task, outputs: Tensor) -> Tensor:
    if task.kind == "embedder":
        return (outputs @ outputs.T).fill_diagonal_(-1).topk(10).indices
    return outputs.view(-1, CANDIDATES).argmax(1) if task.kind == "reranker" else outputs.flatten()


def count_kept(answers: Tensor, dense: Tensor) -> float:
    kept = answers == dense if dense.ndim == 1 else (answers[:, :, None] == dense[:, None]).any(2)
    return float(kept.float().mean())


def fit(name: str, use: str, samples: Sequence[Sample], args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """A fit that the folder has already is not repeated."""
    task, stem = TASKS[name], folder / f"{name}-{use}"
    if not (record := stem.with_suffix(".json")).exists():
        lines = (json.dumps(dict(zip(("text", "passage"), row, strict=False))) for row in itertools.chain(*samples))
        (data := stem.with_suffix(".jsonl")).write_text("\n".join(lines))
        options: dict[str, Any] = {"data": data, "tokenizer": task.model, "use": use, "threads": args.threads}
        options |= {"embedder": {"pooling": "mean"}, "reranker": {"column": "text,passage"}}.get(task.kind, {})
        options |= {"report": stem.with_suffix(".html")} if args.report else {}
        options |= dict(args.budget) or BUDGETS[name]
        start, target = time.process_time(), stem.with_suffix(".onnx")
        result = mod_mlir.fit(fetch(task.model), target, **options, minutes=args.minutes, steps=args.steps)
        assert result.quality
        print(result.verdict, *result.warnings, f"{time.process_time() - start:.0f} s in Python", sep="\n")
        record.write_text(json.dumps(vars(result) | {"interval": result.quality.interval}))
    return dict(json.loads(record.read_text()))


def run(name: str, args: argparse.Namespace, folder: Path) -> None:
    task, count = TASKS[name], COUNTS[TASKS[name].kind]
    samples = read_samples(task, args.data, is_test=False)
    results = {use: fit(name, use, samples[count:], args, folder) for use in args.uses}
    if args.fit_only:
        return
    paths = {"dense": fetch(task.model)} | {use: folder / f"{name}-{use}.onnx" for use in args.uses}
    runners = {key: in_mod_mlir(path, args.threads) for key, path in paths.items()}
    first = args.uses[0]
    fresh, _ = run_all(task, {key: runners[key] for key in ("dense", first)}, samples[:count], args.threads)
    answers, seconds = run_all(task, runners, read_samples(task, args.data, is_test=True)[:count], args.threads)
    for use, result in results.items():
        cells = [task.name, use, f"{seconds['dense'] / seconds[use]:.2f}"]
        cells.append(f"{count_kept(answers[use], answers['dense']):.1%}")
        if task.kind == "classifier":
            labels = torch.tensor([int(line[-1]) for line in (args.data / "sst2_dev.tsv").read_text().splitlines()])
            cells[-1] += (
                f"; accuracy {count_kept(answers[use], labels):.2%} of {count_kept(answers['dense'], labels):.2%}"
            )
        cells.append("{:.1%} to {:.1%}".format(*result["interval"]))
        cells.append(f"{count_kept(fresh[use], fresh['dense']):.1%}" if use == first else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    def read_budget(text: str) -> tuple[str, float]:
        name, _, value = text.partition("=")
        return name.replace("-", "_"), float(value)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_{train,dev}.tsv and wikitext2_{valid,test}.txt")
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--uses", nargs="+", default=["both", "pruning", "routing"], help="values of mod-fit's --use")
    parser.add_argument("--budget", nargs=1, type=read_budget, default=[], help="such as quality=0.95, for all models")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--report", action="store_true", help="write each fit's report beside it")
    parser.add_argument("--fit-only", action="store_true", help="leave the test data unread")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the fitted models there")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| Model | `--use` | Speed-up | Kept, of the test data | The report's interval | Kept, of fresh data |")
    print("|---|---|--:|--:|--:|--:|")
    with open_folder(args.keep) as folder:
        for name in args.models:
            run(name, args, folder)


if __name__ == "__main__":
    main()
