"""This machine's limits: its peak of FMAs, and its bandwidth."""

import statistics
import subprocess
import tempfile
from pathlib import Path


class Gauge:
    """Measures a limit of the machine each time that it is called. Limits drift, so it takes turns with the others."""

    def __init__(self, source: str, threads: int, *flags: str) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._command, self._readings = [f"{self._folder.name}/program", str(threads)], list[float]()
        files = Path(__file__).with_name(source), "-o", self._command[0]
        subprocess.run(["clang-22", "-O2", "-march=native", "-pthread", *flags, *files], check=True)

    def __call__(self) -> float:
        self._readings.append(float(subprocess.check_output(self._command)))
        return self._readings[-1]

    @property
    def median(self) -> float:
        return statistics.median(self._readings)


def gauge_peak(threads: int, precision: str = "f32") -> Gauge:
    """In GFLOP/s. A processor without a dot product of bf16 gives its f32 peak for both."""
    return Gauge("fma_peak.c", threads, f"-DIN_{precision.upper()}")


def gauge_bandwidth(threads: int) -> Gauge:
    """Of reading, in GB/s."""
    return Gauge("read_bandwidth.c", threads)


def measure_peak(threads: int) -> float:
    """The best of five readings, in f32."""
    gauge = gauge_peak(threads)
    return max(gauge() for _ in range(5))
