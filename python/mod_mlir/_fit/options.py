"""What a user can ask of a fit. The command's flags are made from these fields."""

# ruff: noqa: RUF009
# `_option` returns a field.

import math
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from .._tools import Error, PathLike


def _option(summary: str, default: Any = None, kind: type = str, choices: Sequence[str] | None = None) -> Any:
    return field(default=default, metadata={"help": summary, "type": kind, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class Options:
    data: PathLike = _option("text, .csv, .tsv, .jsonl, .parquet, .xlsx, a folder of images, or .npz tensors", MISSING)
    quality: float | None = _option("the share of the dense model's answers to keep; the default budget", kind=float)
    speed_up: float | None = _option("instead, keep the most at this measured gain", kind=float)
    flops: float | None = _option("instead, the share of the blocks' dense FLOPs to keep", kind=float)
    max_loss: float | None = _option("instead, save the most FLOPs within this KL in nats, or 1 - cosine", kind=float)
    precision: str | None = _option("at which the model will ship", choices=("f32", "tf32", "bf16", "f16", "int8"))
    target: str = _option("what the fit runs on, and is timed on", "cpu", choices=("cpu", "sm_80", "sm_90a"))
    route: str = _option("all tokens, or a prompt's, for an early first token", "all", choices=("all", "prompt"))
    tokenizer: PathLike | None = _option("a Hugging Face name or folder, for text")
    processor: PathLike | None = _option("a Hugging Face name or folder, for images")
    column: str | Sequence[str] | None = _option("the column of text, or two with a comma; numbers if no header")
    separator: str | None = _option("between columns, where it is not found; `none` reads whole lines")
    sheet: str | None = _option("of a workbook, if several have the column")
    encoding: str | None = _option("of text that is neither UTF-8 nor marked")
    pooling: str | None = _option("distil the embedding, pooled so", choices=("mean", "cls", "last", "none"))
    output_name: str | None = _option("the model's output to distil, if not its logits or its first")
    length: int | None = _option("the most tokens in a sample; 256, 1024 for prompts, or the model's limit", kind=int)
    select: str = _option(
        "topk fixes what a sample costs, and is not causal", "threshold", choices=("topk", "threshold")
    )
    use: str = _option("routing or pruning alone", "both", choices=("both", "routing", "pruning"))
    rank: int = _option("of the adapters; 0 leaves the model's weights as they are", 16, int)
    minutes: float = _option("the time to take", 10, float)
    steps: int | None = _option("stop training after so many steps, if there is time for them", kind=int)
    report: PathLike | None = _option("an HTML file to write")
    second_data: PathLike | None = _option("other data, read likewise, on which the report also scores the model")
    seed: int = _option("for the order of the data, and all else that is drawn", 0, int)
    threads: int = _option("0 is one per core", 0, int)
    quiet: bool = _option("show no progress", False, bool)

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.quality, self.speed_up, self.flops, self.max_loss)) > 1:
            raise Error("expected at most one of the options '--quality', '--speed-up', '--flops' and '--max-loss'")
        if self.route == "prompt" and self.flops is None and self.max_loss is None:
            raise Error("option '--route': prompt needs --flops or --max-loss")
        if self.use == "pruning" and self.rank == 0:
            raise Error("option '--use': pruning changes the weights, which --rank=0 forbids")
        if self.second_data and not self.report:
            raise Error("option '--second-data' needs --report")
        for each in fields(self):
            choices = each.metadata["choices"]
            if choices and getattr(self, each.name) not in (None, *choices):
                self._reject(each.name, " or ".join(choices))
        for name in ("pooling", "select", "rank", "use", "precision") if self.route == "prompt" else ():
            if getattr(self, name) != getattr(Options, name):
                raise Error(f"option '--{name}' does not apply to --route=prompt")
        ranges = {"quality": (0, 1), "flops": (0, 1), "speed_up": (1, math.inf)}
        for name, (low, high) in (ranges | dict.fromkeys(("max_loss", "minutes"), (0, math.inf))).items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and low < value < high):
                self._reject(name, f"a number above {low}" + (" and below 1" if high == 1 else ""))
        for name, least in (("length", 2), ("rank", 0), ("steps", 0), ("seed", 0), ("threads", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value < 2**31):
                self._reject(name, f"an integer of at least {least}")
        if len(self.columns) > 2 or not all(self.columns):
            self._reject("column", "one column or two")
        if self.separator == "none" and self.columns:
            raise Error("option '--column' needs columns, but --separator is none")
        if self.separator not in (None, "none") and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            self._reject("separator", "one character, tab or none")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            self._reject("encoding", "an encoding such as cp1252")

    def _reject(self, name: str, expected: str) -> None:
        raise Error(f"option '--{name.replace('_', '-')}': expected {expected}, got '{getattr(self, name)}'")

    @property
    def columns(self) -> list[str]:
        if self.column is None:
            return []
        names = self.column if isinstance(self.column, list | tuple) else str(self.column).split(",")
        return [str(name).strip() for name in names]

    @property
    def delimiter(self) -> str:
        return "\t" if self.separator in ("tab", "\\t") else self.separator or ""
