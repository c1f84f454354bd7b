"""Puts the emulator in the driver's place."""

import ctypes
import gc
import inspect
import os
import re
import sys

import pytest

from harness import EMULATOR, ROOT

sys.path.append(str(ROOT / "bench/gpu/hardware"))


def pytest_collection_modifyitems(items):
    if "MOD_GPU_RECORD" in os.environ:  # The others would compile and run, and save nothing.
        items[:] = [item for item in items if re.search(r"\.(check|record)\(", inspect.getsource(item.function))]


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
