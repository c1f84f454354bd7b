"""This process's place among those that `torchrun` has started."""

import os


def _read(name: str, alone: int) -> int:
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else alone


def get_size() -> int:
    return _read("WORLD_SIZE", 1)


def get_rank() -> int:
    return _read("RANK", 0)


def get_place() -> tuple[int, int]:
    """Its number on its machine, and how many that has."""
    return _read("LOCAL_RANK", 0), _read("LOCAL_WORLD_SIZE", 1)
