"""Charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 440, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 34, 22, 46


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""


class _Axis:
    """Round ticks that cover the values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / 4
        power = 10 ** math.floor(math.log10(rough))
        step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
        first = math.floor(low / step + 1e-6)
        self.ticks = [i * step for i in range(first, max(math.ceil(high / step - 1e-6), first + 1) + 1)]
        self._start, self._scale = start, (end - start) / (self.ticks[-1] - self.ticks[0])

    def place(self, value: float) -> float:
        return round(float(self._start + (value - self.ticks[0]) * self._scale), 1)


def draw_line(points: Sequence[Point], x_title: str, y_title: str) -> str:
    points = sorted(point for point in points if math.isfinite(point.x + point.y))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    xs, ys = _Axis([p.x for p in points], _LEFT, right), _Axis([p.y for p in points], bottom, _TOP)
    parts = []
    for tick in ys.ticks:
        y = ys.place(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{tick:.4g}</text>')
    parts += [f'<text x="{xs.place(tick)}" y="{bottom + 18}">{tick:.4g}</text>' for tick in xs.ticks]
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}">{escape(x_title)}</text>')
    parts.append(f'<text transform="translate(12 {(_TOP + bottom) / 2}) rotate(-90)">{escape(y_title)}</text>')
    line = " ".join(f"{xs.place(p.x)},{ys.place(p.y)}" for p in points)
    parts.append(f'<polyline points="{line}"/>')
    for point in points:
        x, y = xs.place(point.x), ys.place(point.y)
        parts.append(f'<circle cx="{x}" cy="{y}" r="{5 if point.label else 3}">')
        parts.append(f"<title>{point.x:.3g}, {point.y:.3g}</title></circle>")
        if point.label:
            parts.append(f'<text class="label" x="{x + 10}" y="{y - 10}">{escape(point.label)}</text>')
    name = escape(f"{y_title} against {x_title}")
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">{"".join(parts)}</svg>'
