"""Driving the command-line tools."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

PathLike = str | os.PathLike[str]


class Error(RuntimeError):
    """A tool or a compiled library refused its input."""


def find_tool(name: str) -> str:
    """The tool of this checkout's build, or else the one on PATH."""
    found = shutil.which(name, path=Path(__file__).resolve().parents[2] / "build" / "bin") or shutil.which(name)
    if found is None:
        raise Error(f"cannot find {name}; run scripts/build, or put it on PATH")
    return found


def run_tool(name: str, *arguments: PathLike) -> str:
    """Runs a tool, and returns what it printed."""
    done = subprocess.run([find_tool(name), *arguments], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Error(done.stderr.strip())
    return done.stdout


def convert(source: PathLike, target: PathLike, **options: str | float | Sequence[float]) -> None:
    """Runs `mod-opt --mod-convert`, whose options are spelled with underscores here: `keep_first=1`.

    The new routers are untrained.
    """

    def spell(value: str | float | Sequence[float]) -> str:
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)

    text = " ".join(f"{name.replace('_', '-')}={spell(value)}" for name, value in options.items())
    run_tool("mod-opt", source, f"--mod-convert={text}", "-o", target)
