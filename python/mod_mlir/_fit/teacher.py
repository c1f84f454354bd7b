"""The dense model that a student learns from, in a private folder where its routed forms are compiled."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from .._description import describe_after, get_roles
from .._model import Model, load
from .._tools import CompilerWarning, Error, Option, PathLike, run_tool, spell_options
from ..torch._autograd import Differentiable
from ..torch._kernels import Kernels, get_type
from ..torch._snapshot import save_tensors
from . import processes
from .data import Batch
from .objective import Embedding, Logits, NextTokens, Objective, TokenLabels
from .options import Options

# A classifier is sure of nearly every sample, which hides most of what it computes. A language model is not.
_CLASSIFIER_TEMPERATURE = 4
TINY_CAPACITY = 0.001
# Measuring and distilling are noisy anyway. Whatever decides or is reported runs as the model will.
QUICK_PRECISION = "bf16"
NO_DROPOUT = {"mod.seed": torch.tensor([-1])}


class Unit(NamedTuple):
    block: int
    kind: str
    """attention, mlp or block."""

    def __str__(self) -> str:
        return str(self.block) if self.kind == "block" else f"{self.block}.{self.kind}"


class Saving(NamedTuple):
    """Shares of the blocks' dense FLOPs."""

    skipped: float
    """If every token skips the unit, but still supplies its key and value."""
    off: float
    """If the unit is switched off."""


def spell_pass(name: str, **options: Option) -> str:
    return f"{name}{{{spell_options(options)}}}"


def call(model: Model, batch: Batch) -> dict[str, Tensor]:
    def adopt(array: Any) -> Tensor:
        return torch.from_numpy(array.astype("f4") if array.dtype.name == "bfloat16" else array)

    return {name: adopt(array) for name, array in model(**batch).items()}


class Trainable:
    """A training library, for tensors on the host. What it saves for the backward pass stays on its device."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self._function = kernels, Differentiable(kernels)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = self._function({name: each.to(self.kernels.device) for name, each in inputs.items()})
        return {name: each.cpu() for name, each in outputs.items()}


class Teacher:
    def __init__(self, source: PathLike, folder: Path, options: Options) -> None:
        self.folder, self._threads = folder, options.threads
        self._target, self.precision, self._device = options.target, options.precision, torch.device("cpu")
        self.has_one_thread = options.threads == 1 and options.target == "cpu"
        if options.target != "cpu" and torch.cuda.is_available():  # Otherwise each call copies the host's tensors.
            self._device = torch.device("cuda", processes.get_place()[0] % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        self.weights = folder / "model.mlir.weights"
        found = describe_after(source, "--emit-bytecode", "-o", folder / "model.mlir")
        if found["routers"]:
            raise Error(f"{source} is routed already; fit the dense model")
        self.has_cache = any(port["role"] in ("cache", "condition") for port in found["inputs"] + found["outputs"])
        self.roles = get_roles(found)
        self.channels = {
            Unit(each["block"], kind): int(n)
            for each in found["blocks"]
            for kind, n in each["prunable"].items()
            if n > 1
        }
        """How many heads or columns each unit has, if they can be removed."""
        report = self._report([])
        self.blocks = len(report["blocks"])
        self.is_causal = all(block["causal"] for block in report["blocks"])
        self.longest: int = report["sequence"]
        """A length that the model takes: its limit, or 1,024."""
        self.original = self.build([], "original")
        self.shipped = self.build([], "shipped", self.precision) if self.precision else self.original
        """The dense library at the precision that will ship."""
        self.inputs = [port for port in self.dense._inputs if port.name not in self.dense._defaults]
        self.objective, self.predicts_tokens = self._choose_objective(options)
        shape = next(port.shape for port in self.dense._outputs if port.name == self.objective.outputs[0])
        self.gives_one_logit = isinstance(self.objective, Logits) and shape[1:] in ((), (1,))
        self.generates = self.is_causal and self.predicts_tokens
        self.pools_last = options.pooling == "last" or (self.is_causal and not self.predicts_tokens)

    @cached_property
    def dense(self) -> Model:
        return self.load(self.original)

    def release(self) -> None:
        """Frees the dense model's weights, until it is next used."""
        vars(self).pop("dense", None)

    def _choose_objective(self, options: Options) -> tuple[Objective, bool]:
        """And whether it has a row for each token."""
        ports = {port.name: port for port in self.dense._outputs if get_type(port).is_floating_point}
        if not ports or options.output_name not in (None, *ports):
            raise Error(f"option '--output-name': expected one of the model's float outputs, {list(ports)}")
        logits = [name for name in ports if "logits" in name.lower()]
        names = [options.output_name] if options.output_name else logits or list(ports)
        if options.pooling:
            return Embedding(options.output_name or next(iter(ports)), self.roles, options.pooling), False
        first = ports[names[0]]
        if not logits and not options.output_name and re.search("hidden|embed|pool", first.name.lower()):
            raise Error(f"the output '{first.name}' does not look like logits; say how it is used with --pooling")
        alike = [name for name in names if name in logits and ports[name].shape == first.shape] or names[:1]
        if len(first.shape) <= 2:
            return Logits(alike, self.roles, _CLASSIFIER_TEMPERATURE, picks_token=first.shape[1:] == (-1,)), False
        if self.is_causal:
            return NextTokens(alike, self.roles, 1, picks_token=False), True
        return TokenLabels(alike, self.roles, _CLASSIFIER_TEMPERATURE, picks_token=False), True

    def _transform(self, passes: Sequence[str], *arguments: PathLike) -> str:
        flags = ("--" + each.replace("{", "=").removesuffix("}") for each in passes)
        return run_tool("mod-opt", "model.mlir", *flags, *arguments, cwd=self.folder)

    def _report(self, passes: Sequence[str], **sizes: int) -> Any:
        report = spell_pass("mod-report", format="json", **sizes)
        return json.loads(self._transform(["mod-drop-cache", *passes, report]))

    def _find_size(self, batch: Batch) -> dict[str, int]:
        """The report's option for sequences, or pictures, as large as those of `batch`."""
        sizes = [batch[p.name].shape[axis] for p in self.inputs for axis, n in enumerate(p.shape) if axis and n < 0]
        return {"sequence": max(sizes)} if sizes else {}

    def count_tokens(self, batch: Batch) -> int:
        return int(self._report([], **self._find_size(batch))["sequence"])

    def count_flops(self, batch: Batch) -> float:
        """Of the blocks, for one token."""
        report = self._report([], **self._find_size(batch))
        return float(report["total"]["dense_flops"] / report["sequence"])

    def find_savings(self, typical: Batch) -> dict[Unit, Saving]:
        """Of each sublayer, or of each block if they cannot be routed apart."""

        def measure(kind: str, keys: str) -> list[float]:
            convert = spell_pass("mod-convert", blocks="all", unit=kind, keys=keys, capacity=TINY_CAPACITY)
            report = self._report([convert], **self._find_size(typical))
            if report["sequence"] < 2:
                raise Error("expected sequences of more than one token")
            return [
                (block["dense_flops"] - block["routed_flops"])
                / (1 - block["tokens"] / report["sequence"])
                / report["total"]["dense_flops"]
                for block in report["blocks"]
            ]

        def measure_all(*kinds: str) -> dict[Unit, Saving]:
            savings: dict[Unit, Saving] = {}
            for kind in kinds:
                skipped = measure(kind, "all")
                off = skipped if kind == "mlp" or self.has_cache else measure(kind, "routed")
                savings |= {Unit(i, kind): Saving(*pair) for i, pair in enumerate(zip(skipped, off, strict=True))}
            return dict(sorted(savings.items()))

        try:
            return measure_all("attention", "mlp")
        except Error:
            return measure_all("block")

    def store(self, name: str, tensors: Mapping[str, Tensor]) -> str:
        """The pass that loads `tensors`."""
        save_tensors({key: each.detach().contiguous() for key, each in tensors.items()}, self.folder / name)
        return spell_pass("mod-load-weights", file=name)

    def read(self, passes: Sequence[str], globs: str = "*") -> dict[str, Tensor]:
        """The parameters that the model has after `passes`, mapped from a file."""
        self._transform(["mod-drop-cache", *passes, spell_pass("mod-save-weights", file="read", names=globs)])
        tensors: dict[str, Tensor] = load_file(self.folder / "read")
        (self.folder / "read").unlink()
        return tensors

    def write(self, passes: Sequence[str], target: PathLike) -> None:
        self._transform(passes, "-o", Path(target).absolute())

    def load(self, library: Path) -> Model:
        return load(library, self._threads)

    def compile(self, passes: Sequence[str], *flags: str) -> Model:
        return self.load(self.build(passes, "library", None, *flags))

    def compile_gradients(self, passes: Sequence[str], globs: Sequence[str], precision: str | None = None) -> Trainable:
        with warnings.catch_warnings(action="ignore", category=CompilerWarning):  # Of norms that share a vector.
            library = self.build(passes, "library", precision, f"--train={','.join(globs)}")
        return Trainable(Kernels(library, self._threads, self._device))

    def build(self, passes: Sequence[str], name: str, precision: str | None = None, *flags: str) -> Path:
        """Replaces the last library of that name, which stays mapped for as long as it is used."""
        library, pipeline = self.folder / f"{name}.so", ",".join(["mod-drop-cache", *passes])
        flags += (f"--target={self._target}", "--cpu=native", *([f"--precision={precision}"] if precision else []))
        run_tool("mod-compile", "model.mlir", f"--passes={pipeline}", *flags, "-o", library, cwd=self.folder)
        return library
