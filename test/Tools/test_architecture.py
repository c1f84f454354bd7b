"""The IR that docs/architecture.md and the README show is what their commands print."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import ROOT
from mod_mlir._tools import find_tool


def to_pattern(line, values):
    """`...` is anything, and a value's name stands for the same value throughout a listing."""
    pattern, named = "", set()
    for piece in re.split(r"( ?\.\.\. ?|%\w+|\s+)", line.split(" //")[0].strip()):
        name = piece[1:]
        if piece.strip() == "...":
            pattern += ".*?"
        elif piece.isspace():
            pattern += r"\s+"
        elif not piece.startswith("%"):
            pattern += re.escape(piece)
        elif name in values:
            pattern += rf"%{values[name]}\b"
        else:
            pattern += f"%(?P={name})" if name in named else rf"%(?P<{name}>\w+)"
            named.add(name)
    return pattern


def test_listings(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    folders = [Path(find_tool("mod-opt")).parent, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, folders))}
    pages = "".join((ROOT / page).read_text() for page in ("docs/architecture.md", "README.md"))
    listings = re.findall(r"```console\n(.*?)```", pages, re.DOTALL)
    assert len(listings) == 6
    for listing in listings:
        values, printed = {}, iter(())
        for line in listing.splitlines():
            if line.startswith("$ "):
                text = subprocess.check_output(line[2:], shell=True, cwd=tmp_path, env=environment, text=True)
                printed = iter(text.splitlines())
                continue
            found = next(filter(None, map(re.compile(to_pattern(line, values)).search, printed)), None)
            assert found, line
            values |= found.groupdict()
