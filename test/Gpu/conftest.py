"""Puts the emulator in the driver's place."""

import ctypes
import gc
import os
import sys

import pytest

from harness import EMULATOR, ROOT

sys.path.append(str(ROOT / "bench/gpu"))


@pytest.fixture(autouse=True)
def emulator(monkeypatch, tmp_path):
    # Once it is loaded, dlopen finds it by its name.
    ctypes.CDLL(EMULATOR)
    monkeypatch.setenv("MOD_EMULATOR_COUNTERS", str(tmp_path / "counters.json"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if "MOD_GPU_RECORD" not in os.environ:
        monkeypatch.setenv("MOD_PTXAS", "")  # The emulator has no use for a cubin.
    yield
    gc.collect()  # A fault stays with the context until its last model is freed.
