"""The files that a fit writes, and those that it must leave alone."""

import hashlib
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._files import get_weights_path
from .._tools import Error
from .options import Options

_LONGEST_NAME = 255


def follow(path: Path) -> Path:
    return Path(os.path.realpath(path))


def list_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """All under it that are not hidden."""
    visible = (f for f in folder.rglob("*") if not any(part[0] == "." for part in f.relative_to(folder).parts))
    return sorted(f for f in visible if f.suffix.lower() in suffixes and f.is_file())


def name_checkpoint(target: Path) -> Path:
    name = os.fsencode(target.name)
    if len(name + b".checkpoint") > _LONGEST_NAME:
        name = hashlib.sha1(name).hexdigest().encode()
    return target.with_name(os.fsdecode(name + b".checkpoint"))


def _are_one(a: Path, b: Path) -> bool:
    return follow(a) == follow(b) or (os.path.exists(a) and os.path.exists(b) and a.samefile(b))


def _is_external_data(path: Path, model: Path) -> bool:
    """ONNX stores the name of such a file in a field that follows the key "location"."""
    if not os.path.isfile(path) or not model.is_file() or not model.stat().st_size:
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = {found[2][: found[1][0]] for found in re.finditer(rb"(?s)\n\x08location\x12(.)(?=(.{1,127}))", data)}
    folders = (model.parent, follow(model).parent)
    return any(_are_one(path, each / os.fsdecode(name)) for each in folders for name in names if b"\0" not in name)


def _check_page(path: Path) -> None:
    """Refuses to let an HTML page take the name or the place of another kind of file."""
    if path.suffix.lower() in (".onnx", ".mlir", ".so", ".h", ".weights", ".data", ".checkpoint", ".safetensors"):
        raise Error(f"cannot write a page to {path}: that is the name of another kind of file")
    if not path.exists() or path.resolve().suffix.lower() in (".html", ".htm"):
        return
    with path.open("rb") as file:
        if file.read(14).lower() not in (b"", b"<!doctype html"):
            raise Error(f"cannot write a page to {path}: it would replace another kind of file")


def check_paths(source: Path, target: Path, options: Options) -> None:
    """Now, rather than when the time is spent."""
    used = [Path(each) for each in (source, options.data, options.second_data) if each is not None]
    for path in used:
        if not path.exists():
            raise Error(f"cannot read {path}: no such file")
    if target.suffix not in (".onnx", ".mlir"):
        raise Error(f"cannot write {target}: expected a name that ends in .onnx or .mlir")
    used.append(Path(get_weights_path(source)))
    written = [target, name_checkpoint(target), *([Path(options.report)] if options.report else [])]
    if target.suffix == ".mlir":
        written.append(Path(get_weights_path(target)))
    elif os.path.exists(target):  # mod-opt replaces the data of a model that it replaces, and no other.
        written.append(Path(f"{follow(target)}.data"))
    for path in written:
        real = follow(path)
        is_free = os.path.isfile(real) or not os.path.lexists(real)
        if not is_free or not real.parent.is_dir() or not os.access(real.parent, os.W_OK):
            raise Error(f"cannot write {path}: expected a file in a folder that can be written")
        if any(_are_one(path, each) for each in used) or _is_external_data(path, source):
            raise Error(f"cannot write {path}: the fit uses that file already")
        used.append(path)
    if options.report:
        _check_page(Path(options.report))
