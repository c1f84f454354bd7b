"""The commands that pip installs. Each becomes the tool of its name."""

import os
import sys

from ._tools import find_tool


def _become(name: str) -> None:
    os.execv(find_tool(name), [name, *sys.argv[1:]])


def mod_opt() -> None:
    _become("mod-opt")


def mod_compile() -> None:
    _become("mod-compile")


def mod_run() -> None:
    _become("mod-run")
