"""The commands that pip installs. Those here become the tool of their name."""

import argparse
import os
import sys
from typing import NoReturn

from ._tools import Error, find_tool


class Parser(argparse.ArgumentParser):
    """For the commands that are Python. A bad flag is an error like any other."""

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help")


def _become(name: str) -> None:
    tool = find_tool(name)
    # Without the compiled tool, as after an editable install, what PATH offers is this very command.
    if os.path.realpath(tool) == os.path.realpath(sys.argv[0]):
        sys.exit(f"error: cannot find {name}; run scripts/build, or install the package again")
    os.execv(tool, [name, *sys.argv[1:]])


def mod_opt() -> None:
    _become("mod-opt")


def mod_compile() -> None:
    _become("mod-compile")


def mod_run() -> None:
    _become("mod-run")
