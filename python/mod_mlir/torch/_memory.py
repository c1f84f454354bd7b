"""Host memory that a training step reuses.

PyTorch returns every large tensor to the system, so each step would fault in and clear its saved tensors and its
gradients anew. They come from one range of addresses instead, where the gradients take the place of the saved tensors.
"""

import bisect
import contextlib
import math
import mmap
import os
import weakref
from collections import deque

import torch
from torch import Tensor

from .._session import Shape

# malloc reuses smaller blocks by itself.
_SMALLEST = 1 << 16
_MAP_NORESERVE = 0x4000


class Arena:
    """Serves one thread at a time, though its tensors may die on any. Its memory goes with the last of them."""

    def __init__(self) -> None:
        self._gaps = [(0, 0)]
        """The start and the end of each, in order."""
        self._released: deque[tuple[int, int]] = deque()
        size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        # Addresses cost nothing until they are used. Where they are limited, PyTorch allocates.
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            self._bytes, self._gaps = memoryview(pages), [(0, size)]
            pages.madvise(mmap.MADV_HUGEPAGE)

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        span = self._take(size + -size % mmap.PAGESIZE) if size >= _SMALLEST else None
        if span is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._bytes[span[0] : span[0] + size]
        weakref.finalize(block, self._released.append, span).atexit = False
        flat = torch.frombuffer(block, dtype=dtype)
        return flat.set_(flat.untyped_storage(), 0, shape)

    def _take(self, size: int) -> tuple[int, int] | None:
        while self._released:
            self._add_gap(*self._released.pop())
        # Saved tensors are stacked in the last gap and die from the top down. Gradients follow them down, which keeps
        # what is free in one piece.
        for i in reversed(range(len(self._gaps) - 1)):
            start, end = self._gaps[i]
            if end - start >= size:
                self._gaps[i : i + 1] = [(start, end - size)] if end - start > size else []
                return end - size, end
        start, end = self._gaps[-1]
        if end - start < size:
            return None
        self._gaps[-1] = start + size, end
        return start, start + size

    def _add_gap(self, start: int, end: int) -> None:
        i = bisect.bisect(self._gaps, (start, end))
        if i < len(self._gaps) and self._gaps[i][0] == end:
            end = self._gaps.pop(i)[1]
        if i and self._gaps[i - 1][1] == start:
            i -= 1
            start = self._gaps.pop(i)[0]
        self._gaps.insert(i, (start, end))
