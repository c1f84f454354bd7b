"""Compiling for the emulator's GPU, and running on it."""

import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from checks import Check, Expected, load_model

from harness import TOLERANCE, assert_close
from mod_mlir._tools import run_tool

PTXAS = shutil.which("ptxas") or shutil.which("/usr/local/cuda/bin/ptxas")
PRECISIONS = ["f32", "tf32", "bf16", "f16"]
TILINGS = range(3)
# The largest relative error of rounding an operand.
ROUNDING = {"f32": 0, "tf32": 2**-11, "f16": 2**-11, "bf16": 2**-8}
# Its length is prime, so no two rows or columns of an array are alike.
NOISE = np.random.default_rng(0).standard_normal(65521, "f4")


def draw(*shape):
    """Normal numbers. All arrays take them from one cycle, so that the bundle's inputs compress."""
    return np.resize(np.roll(NOISE, np.random.default_rng(shape).integers(len(NOISE))), shape)


def round_to(x, precision):
    """An f32 array, rounded as an operand of a product is, in f64."""
    bits = x.view("u4")
    rounded = {
        "f32": x,
        "f16": x.astype("f2"),
        "tf32": ((bits + 0x1000) >> 13 << 13).view("f4"),
        "bf16": ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view("f4"),
    }
    return rounded[precision].astype("f8")


class Library:
    """A compiled model. Under MOD_GPU_RECORD, its checks are saved there instead, to be replayed on a GPU."""

    def __init__(self, source, precision="f32", *flags):
        self.path = source.with_name(f"{source.stem}-{precision}.so")
        flags += (f"--precision={precision}",) if precision else ()
        target = "sm_90a" if os.environ.get("MOD_EMULATOR_SM") == "90" else "sm_80"
        run_tool("mod-compile", source, f"--target={target}", *flags, "-o", self.path)
        self.source, self.flags, self.models, self.case = source, flags, {}, None

    def load(self, tiling=""):
        if tiling not in self.models:
            self.models[tiling] = load_model(self.path, str(tiling))
        return self.models[tiling]

    def enter(self, name, tensors):
        """Runs the entry `name` on those of `tensors` that it takes."""
        model = self.load()
        entry = model._read_entries()[name]
        model._check(model._api.mod_session_set_entry(model._session, name.encode()))
        model._inputs, model._outputs = entry.inputs, entry.outputs
        return model(**{port.name: tensors[port.name] for port in entry.inputs})

    def check(self, feed, expected, tolerance=TOLERANCE, where=..., tilings=("",)):
        """Every tiling gives the same bits, which are close to `expected`."""
        if "MOD_GPU_RECORD" in os.environ:
            self.record("run", feed, expected, tolerance, where, tilings)
            return
        first, *others = (self.load(tiling)(**feed) for tiling in tilings)
        for name in expected:
            assert_close(first[name], expected[name], where, tolerance)
            for other in others:
                np.testing.assert_array_equal(other[name], first[name])

    def record(self, kind, feed, expected, tolerance=TOLERANCE, where=..., tilings=("",)):
        if "MOD_GPU_RECORD" not in os.environ:
            return
        if not self.case:
            test = re.findall(r"[\w.]+", os.environ["PYTEST_CURRENT_TEST"].split("::test_")[-1].removesuffix(" (call)"))
            self.case = Path(os.environ["MOD_GPU_RECORD"], "-".join([*test, *[kind] * (kind != "run")]))
            self.case.mkdir()
            for suffix in ("", ".weights"):
                shutil.copy(f"{self.path}{suffix}", self.case / f"sm_80.so{suffix}")
            if b"mma.sync" in self.path.read_bytes():  # Other kernels are the same for both targets.
                run_tool("mod-compile", self.source, "--target=sm_90a", *self.flags, "-o", self.case / "sm_90a.so")
        where = np.array(True if where is ... else where)
        samples = {name: Expected.of(array[where]) for name, array in expected.items()}
        Check(kind, feed, samples, tolerance, where, list(map(str, tilings))).save(self.case)


def read_counters():
    """The emulator's totals, as of the last synchronisation with the host."""
    return json.loads(Path(os.environ["MOD_EMULATOR_COUNTERS"]).read_text())


def count(model, feed, kind):
    """What one run adds to each counter, over the kernels of one kind."""

    def run():
        model(**feed)
        totals = Counter()
        for name, kernel in read_counters()["kernels"].items():
            if name.startswith(kind):
                totals.update({key: value for key, value in kernel.items() if isinstance(value, int)})
        return totals

    before = run()
    return run() - before
