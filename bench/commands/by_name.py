"""Runs models by their names, beside sentence-transformers and transformers, and compares the results."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import mod_mlir

QUESTIONS = (
    "What is the capital of France?",
    "Translate to German: My name is Ada, and I like trains.",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that adds two numbers.",
)
NEW_TOKENS = 48


def count_equal(ours: list[Any], theirs: list[Any], what: str) -> str:
    return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} {what} equal"


def compare_records(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], key: str, what: str) -> str:
    error = max(abs(a["score"] - b["score"]) for a, b in zip(ours, theirs, strict=True))
    return (
        f"{count_equal([each[key] for each in ours], [each[key] for each in theirs], what)}, scores within {error:.0e}"
    )


def compare_vectors(model: mod_mlir.Pretrained, texts: list[str]) -> str:
    error = np.abs(model.encode(texts) - SentenceTransformer(model.name, device="cpu").encode(texts)).max()
    return f"{len(texts)} vectors within {error:.0e}"


def compare_labels(model: mod_mlir.Pretrained, texts: list[str]) -> str:
    theirs = transformers.pipeline("text-classification", model.name, device="cpu")(texts, truncation=True)
    return compare_records(model.classify(texts), theirs, "label", "labels")


def compare_ranks(model: mod_mlir.Pretrained, texts: list[str]) -> str:
    query = "a funny film for the whole family"
    theirs = CrossEncoder(model.name, device="cpu").rank(query, texts)
    return compare_records(model.rank(query, texts), theirs, "corpus_id", "places")


def compare_chats(model: mod_mlir.Pretrained, _: list[str]) -> str:
    """One conversation, so that later turns start from the cache."""
    pipeline = transformers.pipeline("text-generation", model.name, dtype=torch.float32, device="cpu")
    messages, ours, theirs = [], [], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        ours.append("".join(model.chat(messages, max_new_tokens=NEW_TOKENS, stream=True)))
        messages = pipeline(messages, max_new_tokens=NEW_TOKENS, do_sample=False)[0]["generated_text"]
        theirs.append(messages[-1]["content"])
    return count_equal(ours, theirs, "turns")


def compare_texts(model: mod_mlir.Pretrained, texts: list[str]) -> str:
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(model.name)
    prompts = [*QUESTIONS, *(f"Translate to French: {text}" for text in texts[:8])]
    inputs = (model.tokenizer(prompt, return_tensors="pt") for prompt in prompts)
    tokens = [reference.generate(**each, max_new_tokens=NEW_TOKENS)[0] for each in inputs]
    theirs = [model.tokenizer.decode(each, skip_special_tokens=True) for each in tokens]
    return count_equal(model.generate(prompts, max_new_tokens=NEW_TOKENS), theirs, "texts")


MODELS: dict[str, Callable[[mod_mlir.Pretrained, list[str]], str]] = {
    "sentence-transformers/all-MiniLM-L6-v2": compare_vectors,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": compare_labels,
    "cross-encoder/ms-marco-MiniLM-L6-v2": compare_ranks,
    "HuggingFaceTB/SmolLM2-135M-Instruct": compare_chats,
    "google/flan-t5-small": compare_texts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sst2_dev.tsv")
    parser.add_argument("models", nargs="*", default=list(MODELS), help="; ".join(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    texts = [row.partition("\t")[0] for row in (args.data / "sst2_dev.tsv").read_text().splitlines()[:98]]
    texts += [" ".join(texts), "Ünïcödé, 日本語 and  spaces "]
    print("| Model | Result |\n|---|---|")
    for name in args.models:
        print(f"| {name} | {MODELS[name](mod_mlir.from_pretrained(name, threads=args.threads), texts)} |", flush=True)


if __name__ == "__main__":
    main()
