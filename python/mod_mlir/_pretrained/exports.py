"""The cache of models that were exported to ONNX."""

import contextlib
import hashlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from .._tools import Error
from .repository import Repository
from .tasks import Task

# Raise it when an export comes to hold something else.
_VERSION = 1
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def _get_cache() -> Path:
    """Beside the compiled libraries."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mod-mlir")
    return Path(os.environ.get("MOD_CACHE_DIR") or usual, "exports")


def _make_key(repository: Repository, task: Task) -> str:
    """A snapshot of the Hub is named after its commit. A user's folder can change."""
    files = repository.find(*_WEIGHTS) if repository.is_local else []
    stamps = [
        (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in (os.stat(repository.folder / f) for f in files)
    ]
    identity = _VERSION, task.name, repository.folder.resolve(), repository.config, stamps
    return f"{Path(repository.name).resolve().name[:80]}-{hashlib.sha1(repr(identity).encode()).hexdigest()[:16]}"


def find_export(repository: Repository, task: Task, progress: bool) -> list[Path]:
    """A folder appears in the cache by renaming, so processes can share it."""
    if not repository.find(*_WEIGHTS):
        raise Error(f"{repository.name} has neither onnx/{task.parts[0]}.onnx nor model.safetensors")
    folder = _get_cache() / _make_key(repository, task)
    if not folder.exists():
        if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
            raise Error(f"{repository.name} has no ONNX, and exporting it needs PyTorch: pip install 'mod-mlir[torch]'")
        repository.fetch(*_WEIGHTS)
        if progress:
            print(f"exporting {repository.name} to ONNX, once", file=sys.stderr)
        from .pytorch import export_task

        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as partial:
            (made := Path(partial, "export")).mkdir()
            export_task(repository, task, made)
            with contextlib.suppress(OSError):  # Another process was first.
                made.rename(folder)
    return [folder / f"{part}.onnx" for part in task.parts]
