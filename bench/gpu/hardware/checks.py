"""Numerical checks, which test/Gpu records and a GPU replays.

A case is a folder with a library for each target, such as sm_90a.so, and a numbered folder for each check.
"""

import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from unittest import mock

import numpy as np
from device import Arrays, DeviceRun
from numpy.typing import NDArray
from plan import Plan
from workers import Result

import mod_mlir

Kind = Literal["run", "decode", "train"]
MOST_VALUES = 16384


def load_model(library: Path, tiling: str = "", code: Path | None = None) -> mod_mlir.Model:
    with mock.patch.dict(os.environ, MOD_GPU_TILES=tiling, MOD_GPU_CODE=str(code or "")):
        return mod_mlir.load(library)


@dataclass(frozen=True)
class Expected:
    """An output, or a sample of a large one. The stride is coprime to its size, and so meets every column."""

    values: NDArray[Any]
    stride: int
    largest: float

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        finite = np.isfinite(array) & (array.dtype.kind == "f")
        strides = itertools.count(max(math.ceil(array.size / MOST_VALUES), 1))
        stride = next(n for n in strides if math.gcd(n, array.size) == 1) if finite.all() else 1
        return cls(array.ravel()[::stride], stride, float(np.abs(array[finite]).max(initial=0)))

    def find_error(self, array: NDArray[Any]) -> float:
        """As a share of the largest finite float. It is infinite unless all other values are equal."""
        got, finite = array.ravel()[:: self.stride], np.isfinite(self.values) & (self.values.dtype.kind == "f")
        must_be_finite = array if self.stride > 1 else got[finite]
        if (
            not np.array_equal(got[~finite], self.values[~finite], equal_nan=True)
            or not np.isfinite(must_be_finite).all()
        ):
            return math.inf
        error = float(np.abs(got[finite].astype("f8") - self.values[finite]).max(initial=0))
        return error / self.largest if self.largest else math.inf if error else 0


def assert_same_bits(got: Arrays, expected: Arrays, what: str) -> None:
    for name in expected:
        np.testing.assert_array_equal(got[name], expected[name], f"{what} changes output '{name}'")


@dataclass(frozen=True)
class Check:
    kind: Kind
    inputs: Arrays
    outputs: dict[str, Expected]
    tolerance: float
    where: NDArray[np.bool_]
    """Which of each output's values matter, by its first axes."""
    tilings: list[str]

    def save(self, case: Path) -> None:
        """Each array is a file, so that the bundle holds equal ones once."""
        folder = case / str(len(list(case.glob("*/"))))
        folder.mkdir()
        for i, array in enumerate(
            [self.where, *self.inputs.values(), *(each.values for each in self.outputs.values())]
        ):
            np.save(folder / f"{i}.npy", array)
        fields = {"kind": self.kind, "tolerance": self.tolerance, "tilings": self.tilings, "inputs": [*self.inputs]}
        outputs = {name: [each.stride, each.largest] for name, each in self.outputs.items()}
        (folder / "check.json").write_text(json.dumps(fields | {"outputs": outputs}))

    @classmethod
    def load_all(cls, case: Path) -> Iterator[Self]:
        for path in sorted(case.glob("*/check.json")):
            fields, arrays = (
                json.loads(path.read_text()),
                (np.load(path.with_name(f"{i}.npy")) for i in itertools.count()),
            )
            where, inputs = next(arrays), {name: next(arrays) for name in fields["inputs"]}
            outputs = {name: Expected(next(arrays), *rest) for name, rest in fields["outputs"].items()}
            yield cls(fields["kind"], inputs, outputs, fields["tolerance"], where, fields["tilings"])

    def measure(self, got: Arrays) -> Result:
        """For the output that is furthest off."""
        errors = {name: each.find_error(got[name][self.where]) for name, each in self.outputs.items()}
        worst = max(errors, key=errors.__getitem__)
        shapes = [list(each.shape) for each in self.inputs.values()][:4]
        return {"error": errors[worst], "tolerance": self.tolerance, "tensor": worst, "input_shapes": shapes}


def find_cases(plan: Plan, target: str, *kinds: Kind) -> list[str]:
    cases = sorted(path.parent for path in plan.bundle.glob(f"checks/*/{target}.so") if target in plan.targets)
    return [
        f"{case.name}:{target}" for case in cases if json.loads((case / "0/check.json").read_text())["kind"] in kinds
    ]


def run(model: mod_mlir.Model, inputs: Arrays, replays: bool) -> Arrays:
    """Each tensor has an allocation of its own, whose bounds a sanitizer knows."""
    device_run = DeviceRun(model, inputs)
    device_run.queue()
    outputs = device_run.read()
    if replays:
        device_run.poison()
        device_run.queue()
        assert_same_bits(device_run.read(), outputs, "replaying a graph")
    return outputs


def decode(model: mod_mlir.Model, inputs: Arrays, prompt: int) -> Arrays:
    """After the prompt, a token at a time. Steps from the second on replay a graph."""
    model.reset()
    ends = range(prompt, inputs["input_ids"].shape[1] + 1)
    steps = []
    for start, end in zip([0, *ends], ends, strict=False):
        part: dict[str, Any] = {name: each[:, start:end] for name, each in inputs.items() if each.dtype.kind == "i"}
        steps.append(model.append(**{**inputs, **part}))
    return {name: np.concatenate([step[name] for step in steps], 1) for name in steps[0]}


def replay_case(plan: Plan, job: str) -> Result:
    """The worst of a case's checks. Every tiling must give the same bits."""
    name, target = job.split(":")
    case, results = plan.bundle / "checks" / name, []
    checks = list(Check.load_all(case))
    models = {tiling: load_model(case / f"{target}.so", tiling) for check in checks for tiling in check.tilings}
    for check in checks:
        # The first check is often of no rows, or of one.
        replays = check is checks[:2][-1]
        first, *others = (
            decode(models[tiling], check.inputs, max(check.inputs["input_ids"].shape[1] // 4, 1))
            if check.kind == "decode"
            else run(models[tiling], check.inputs, replays)
            for tiling in check.tilings
        )
        results.append(check.measure(first))
        for tiling, other in zip(check.tilings[1:], others, strict=True):
            wanted = {name: first[name] for name in check.outputs}
            assert_same_bits(other, wanted, f"with an error of {results[-1]['error']:.2g}, tiling {tiling}")
    return max(results, key=lambda result: result["error"] / max(result["tolerance"], 1e-30)) | {"checks": len(checks)}
