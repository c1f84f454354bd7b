"""The processes that `torchrun` starts. The first plans, judges and writes; all of them distil."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .processes import get_size

T = TypeVar("T")


@contextmanager
def joining() -> Iterator[None]:
    """What they exchange is small, and lies on the host. The others wait for as long as the first plans."""
    is_ours = get_size() > 1 and not dist.is_initialized()
    if is_ours:
        dist.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        if is_ours:
            dist.destroy_process_group()


def share(value: T) -> T:
    """The first process's `value`."""
    values = [value]
    if get_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def average(tensors: Sequence[Tensor]) -> None:
    if get_size() > 1:
        flat = torch.nn.utils.parameters_to_vector(tensors) / get_size()
        dist.all_reduce(flat)
        torch.nn.utils.vector_to_parameters(flat, tensors)
