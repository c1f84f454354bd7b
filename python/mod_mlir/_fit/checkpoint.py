"""What an interrupted fit resumes from."""

import hashlib
import io
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from .._files import replacing
from .._tools import Error
from .options import Options
from .paths import follow, name_checkpoint
from .plan import Choice, Finding, Price, Style
from .pruning import Channels
from .teacher import Unit

# Version 2 added fields, whose defaults are what version 1 did.
_VERSION = 2
# A file names each class by the module that held it when the file was written.
_STORED_CLASSES = [Unit, (Unit, "mod_mlir._fit.subject.Unit"), Channels, Choice, Finding, Price, Style]
# A fit may resume with other values for these.
_FREE_OPTIONS = ("data", "minutes", "report", "second_data", "threads", "quiet")


def _hash_weights(path: Path) -> bytes:
    """Of the file as it would be if it were tied to no MLIR, which is what stored keys hold."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little")).replace(b'"mod.tied":"1",', b"").rstrip()
        header += b" " * (-len(header) % 8)
        return hashlib.file_digest(file, lambda: hashlib.sha1(len(header).to_bytes(8, "little") + header)).digest()


def make_key(weights: Path, options: Options) -> str:
    """A hash of the weights, the data and the options. Defaults are left out, so that a release can add options."""
    given = (each.name for each in fields(options) if getattr(options, each.name) != each.default)
    chosen = sorted((name, str(getattr(options, name))) for name in given if name not in _FREE_OPTIONS)
    key, data = hashlib.sha1(repr(chosen).encode()), Path(options.data)
    if data.is_dir():
        images = [file for file in sorted(data.rglob("*")) if file.is_file() and "checkpoint" not in file.name]
        key.update(repr([(file.name, file.stat().st_size) for file in images]).encode())
    if weights.is_file():
        key.update(_hash_weights(weights))
    if data.is_file():
        with data.open("rb") as file:
            key.update(hashlib.file_digest(file, "sha1").digest())
    return key.hexdigest()


class Checkpoint:
    def __init__(self, target: Path, key: str) -> None:
        self.path, self._key = name_checkpoint(target), key

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            with torch.serialization.safe_globals(_STORED_CLASSES), self.path.open("rb") as file:
                saved = torch.load(file, weights_only=True)
            version, key = saved["version"], saved["key"]
        except Exception:  # Unpickling a file of another kind can raise anything.
            raise Error(f"{self.path} is damaged, or is not a checkpoint; remove it to start again") from None
        if version not in range(1, _VERSION + 1):
            raise Error(f"{self.path} has version {version}, and this mod-fit reads up to {_VERSION}")
        if key != self._key:
            raise Error(f"{self.path} is from a fit of another model, data or options; remove it to start again")
        return dict(saved["state"])

    def save(self, state: dict[str, Any]) -> None:
        contents = io.BytesIO()  # PyTorch would report a full disk as an error of its own.
        torch.save({"version": _VERSION, "key": self._key, "state": state}, contents)
        with replacing(self.path) as partial:
            partial.write_bytes(contents.getbuffer())

    def remove(self) -> None:
        follow(self.path).unlink(missing_ok=True)
