"""The time that a fit has, and its progress."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from .printing import make_visible

T = TypeVar("T")


class Clock:
    """Counts the seconds of earlier, interrupted runs too."""

    def __init__(self, minutes: float, quiet: bool) -> None:
        self.total, self._start = 60 * minutes, time.monotonic()
        self._bar = tqdm(
            total=self.total,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            mininterval=0.2 if sys.stderr.isatty() else 15,
            miniters=0,
            disable=quiet,
        )

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def add(self, seconds: float) -> None:
        self._start -= seconds

    def show(self, doing: str, at_once: bool = True) -> None:
        left = tqdm.format_interval(max(self.total - self.elapsed, 0))
        self._bar.set_description_str(f"{left} left, {make_visible(doing)}", refresh=False)
        self._bar.update(min(self.elapsed, self.total) - self._bar.n)
        if at_once:
            self._bar.refresh()

    def tell(self, news: str) -> None:
        """In a line that stays."""
        if not self._bar.disable:
            self._bar.write(make_visible(news), file=sys.stderr)

    def ration(self, items: Iterable[T], share: float, doing: str, least: int = 1) -> Iterator[T]:
        """The first `least` items, and as many more as can be dealt with in `share` of the total time."""
        self.show(doing)
        start = self.elapsed
        for count, item in enumerate(items, 1):
            yield item
            self.show(doing, at_once=False)
            if count >= least and (self.elapsed - start) * (count + 1) / count > share * self.total:
                return

    def close(self, finished: bool) -> None:
        if finished:
            self._bar.n = self.total
            self._bar.set_description_str(f"took {tqdm.format_interval(self.elapsed)}", refresh=False)
        self._bar.close()
