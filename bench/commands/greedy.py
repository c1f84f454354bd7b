"""Checks that pretrained language models generate the same greedy tokens as in transformers."""

import argparse
import sys

import torch
import transformers

import mod_mlir
from models.hub import fetch

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPTS = ["The history of the compiler begins", "Once", "Here is a short story about a lighthouse keeper and her cat."]


def check(name: str, count: int, threads: int) -> bool:
    """Ours takes the prompts as one ragged batch, and then each alone, as transformers does."""
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    original.generation_config = transformers.GenerationConfig()  # No token stops it.
    expected = [original.generate(torch.tensor([each]), max_new_tokens=count)[0].tolist() for each in prompts]

    model = mod_mlir.compile(fetch(name, "AutoModelForCausalLM"), decode=True, threads=threads)
    together = model.generate(prompts, count)
    alone = [model.generate([each], count)[0] for each in prompts]
    same = [
        sum(got.tolist() == tokens for got, tokens in zip(rows, expected, strict=True)) for rows in (alone, together)
    ]
    print(f"| {name} | {same[0]} of {len(prompts)} | {same[1]} of {len(prompts)} |", flush=True)
    return same == [len(prompts)] * 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print("| Model | The same tokens, alone | In a ragged batch |\n|---|--:|--:|")
    return 0 if all([check(name, args.tokens, args.threads) for name in args.models]) else 1


if __name__ == "__main__":
    sys.exit(main())
