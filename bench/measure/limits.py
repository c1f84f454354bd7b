"""Makes this machine look like an older one to the peers."""

import os
import subprocess
import sys
from pathlib import Path

from models.hub import CACHE


def restart_with_only_avx2() -> None:
    """ONNX Runtime has no option for that, so the command runs again with CPUID masked. Its children are not."""
    library = CACHE / "only_avx2.so"
    if os.environ.pop("LD_PRELOAD", None) == str(library):
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    files = Path(__file__).with_name("only_avx2.c"), "-o", library
    subprocess.run(["clang-22", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", *files], check=True)
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": str(library), "ONEDNN_MAX_CPU_ISA": "AVX2"})
