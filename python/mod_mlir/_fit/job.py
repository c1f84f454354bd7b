"""What every kind of fit does first and last."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from .._tools import Error, PathLike
from . import processes
from .checkpoint import Checkpoint, make_key
from .clock import Clock
from .data import Data
from .options import Options
from .paths import check_paths
from .result import FitResult
from .sources import open_source
from .teacher import Teacher

SECONDS_BETWEEN_SAVES = 10


@contextmanager
def _using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)


class Job(ABC):
    def __init__(self, source: PathLike, target: PathLike, options: Options) -> None:
        self._source, self._target, self._options = Path(source), Path(target), options
        if processes.get_size() > 1:
            if options.route == "prompt":
                raise Error("option '--route': prompt runs in one process, and not under torchrun")
            threads = options.threads or max(len(os.sched_getaffinity(0)) // processes.get_place()[1], 1)
            self._options = replace(options, threads=threads, quiet=options.quiet or processes.get_rank() > 0)
        if not processes.get_rank():  # The others write nothing.
            check_paths(self._source, self._target, options)

    def execute(self) -> FitResult:
        self._clock, result = Clock(self._options.minutes, self._options.quiet), None
        try:
            with tempfile.TemporaryDirectory(prefix="mod-mlir-") as folder, _using_threads(self._options.threads):
                self._open(Path(folder))
                result = self._fit()
                if not processes.get_rank():
                    self._checkpoint.remove()
                return result
        finally:
            self._clock.close(finished=result is not None)

    def _open(self, folder: Path) -> None:
        options, clock = self._options, self._clock
        clock.show("compiling the dense model")
        self._teacher = teacher = Teacher(self._source, folder, options)
        self._compile_seconds = clock.elapsed
        if not options.threads:  # PyTorch does not look at a container's quota.
            torch.set_num_threads(min(torch.get_num_threads(), teacher.dense._api.mod_count_cores()))
        clock.show("reading the data")
        self._summaries: list[str] = []
        self._data, self._held = self._read(options.data).split()
        self._second = None
        if options.second_data:
            self._second = self._read(options.second_data)
            if not self._second.samples:
                raise Error(f"{options.second_data} is too short to give a sample; add text, or lower --length")
        self._savings = teacher.find_savings(self._data.get_typical())
        self._checkpoint = Checkpoint(self._target, make_key(teacher.weights, options))

    def _read(self, path: PathLike) -> Data:
        source = open_source(path, self._teacher, self._options)
        self._summaries.append(f"{source.name}: {source.summary}")
        self._clock.tell(self._summaries[-1])
        return Data.shuffle(source, self._options.seed)

    @abstractmethod
    def _fit(self) -> FitResult:
        """Writes the model, and any report."""
