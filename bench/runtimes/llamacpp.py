"""llama.cpp, built for this machine from the source package of its Python bindings."""

import ctypes
import importlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from models.hub import CACHE

VERSION = "0.3.38"
HOME = CACHE / f"llama_cpp_python-{VERSION}"
SOURCE = HOME / "vendor/llama.cpp"


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def _build(is_native: bool) -> Path:
    """The folder of its libraries. One that is not native has AVX2, and nothing later."""
    if not HOME.exists():
        wanted = "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"
        _run(sys.executable, "-m", "pip", "download", "--quiet", f"--dest={CACHE}", *wanted)
        with tarfile.open(f"{HOME}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    if not (folder := HOME / ("native" if is_native else "avx2")).exists():
        options = {"GGML_NATIVE": is_native, "CMAKE_BUILD_RPATH_USE_ORIGIN": True, "LLAMA_BUILD_COMMON": False}
        options |= {f"GGML_{name}": not is_native for name in ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")}
        options |= {f"LLAMA_BUILD_{name}": False for name in ("APP", "EXAMPLES", "TESTS", "TOOLS")}
        flags = (f"-D{name}={value}" for name, value in options.items())
        _run("cmake", "-GNinja", "-S", SOURCE, "-B", HOME / "build", "-DCMAKE_BUILD_TYPE=Release", *flags)
        _run("cmake", "--build", HOME / "build", "--target", "llama", f"--parallel={len(os.sched_getaffinity(0))}")
        shutil.copytree(HOME / "build/bin", folder, symlinks=True)
    return folder


def load(is_native: bool) -> Any:
    """The bindings. A process can have only one build."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(_build(is_native))
    sys.path.append(str(HOME))
    return importlib.import_module("llama_cpp")


def quantize(bindings: Any, name: str, kind: str) -> Path:
    """With every matrix in `kind`, such as Q4_0."""
    if not (halves := HOME / f"{name.rpartition('/')[2]}.gguf").exists():
        folder = snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        _run(sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outtype=f16", f"--outfile={halves}")
    if not (path := halves.with_suffix(f".{kind}.gguf")).exists():
        settings = bindings.llama_model_quantize_default_params()
        settings.ftype, settings.pure = getattr(bindings, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
        if bindings.llama_model_quantize(bytes(halves), bytes(path), ctypes.byref(settings)):
            raise SystemExit(f"error: llama.cpp cannot quantise {halves}")
    return path


class InLlamaCpp:
    def __init__(self, bindings: Any, path: Path, threads: int, *, has_flash: bool) -> None:
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": has_flash}
        self._model = bindings.Llama(str(path), n_ctx=1024, verbose=False, **options)

    def rewind(self, length: int) -> None:
        self._model.n_tokens = length

    def append(self, tokens: list[int]) -> Any:
        """The last one's logits."""
        self._model.eval(tokens)
        return np.ctypeslib.as_array(self._model._ctx.get_logits_ith(-1), [self._model.n_vocab()])
