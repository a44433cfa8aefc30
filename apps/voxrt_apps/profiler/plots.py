"""A profile's plots, as SVG. Colours and type come from the page's style sheet."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape

from voxrt.timing import Span
from voxrt_apps.profiler.report import Stats
from voxrt_apps.profiler.tables import number

WIDTH, LEFT, RIGHT, LANE, AXIS = 920, 90, 24, 24, 36
_HEIGHT = 200
_PIXELS_PER_SPAN, _WIDEST = 1.5, 12_000
_MAX_MARKS = 20_000


def timeline(spans: Sequence[Span]) -> str:
    """A lane for each stage. A long run gets wider, and scrolls."""
    spans = spans[:_MAX_MARKS]
    lanes = list(dict.fromkeys(span.stage for span in spans))
    width = int(min(max(WIDTH, len(spans) * _PIXELS_PER_SPAN), _WIDEST))
    end_s = max(span.start_s + span.duration_s for span in spans) or 1e-6
    unit, scale = ("s", 1.0) if end_s >= 10 else ("ms", 1e3)
    x = _linear(0, end_s * scale, LEFT, width - RIGHT)
    marks = [
        f'<rect x="{x(span.start_s * scale):.1f}" y="{lanes.index(span.stage) * LANE + 4}" '
        f'width="{max(x(span.duration_s * scale) - LEFT - 0.6, 0.8):.1f}" height="{LANE - 8}">'
        f"<title>{escape(span.stage)}: {number(span.duration_s * 1e3)} ms</title></rect>"
        for span in spans
    ]
    ticks = _ticks(0, end_s * scale, width // 100)
    height = len(lanes) * LANE
    return _svg(width, height, _x_axis(ticks, x, height, unit), _lane_names(lanes), marks)


def percentiles(stages: dict[str, Stats]) -> str:
    """From p50 to p99 for each stage, on a log scale."""
    low = math.floor(math.log10(max(min(stats.p50 for stats in stages.values()), 1e-3)))
    high = math.floor(math.log10(max(*(stats.p99 for stats in stages.values()), 1e-3))) + 1
    place = _linear(low, high, LEFT, WIDTH - RIGHT)

    def x(ms: float) -> float:
        return place(math.log10(max(ms, 10.0**low)))

    marks = []
    for lane, stats in enumerate(stages.values()):
        y = lane * LANE + LANE / 2
        marks.append(f'<path class="range" d="M{x(stats.p50):.1f} {y}H{x(stats.p99):.1f}"/>')
        for kind, name in (("c", "p99"), ("b", "p90"), ("a", "p50")):
            ms = getattr(stats, name)
            marks.append(_dot(x(ms), y, kind, f"{name}: {number(ms)} ms"))
    height = len(stages) * LANE
    axis = _x_axis([10.0**power for power in range(low, high + 1)], x, height, "ms")
    return _svg(WIDTH, height, axis, _lane_names(stages), marks)


def scatter(series: Sequence[Sequence[tuple[float, float, str]]], x_unit: str) -> str:
    """Up to three series of (x, milliseconds, label)."""
    points = [point for points in series for point in points]
    right = max(max(point[0] for point in points), 2)
    low, high = min(0, *(p[1] for p in points)), max(1e-3, *(p[1] for p in points)) * 1.1
    x, y = _linear(0, right, LEFT, WIDTH - RIGHT), _linear(low, high, _HEIGHT, 6)
    grid = [
        f'<path class="grid" d="M{LEFT} {y(tick):.1f}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:g} ms</text>'
        for tick in _ticks(low, high, 5)
    ]
    marks = [
        _dot(x(at), y(ms), kind, f"{label}: {number(ms)} ms")
        for kind, points in zip("abc", series, strict=False)
        for at, ms, label in points[:_MAX_MARKS]
    ]
    ticks = [tick for tick in _ticks(0, right, 9) if tick.is_integer()]
    return _svg(WIDTH, _HEIGHT, grid, _x_axis(ticks, x, _HEIGHT, x_unit), marks)


def _linear(low: float, high: float, start: float, stop: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (stop - start)


def _ticks(low: float, high: float, most: int) -> list[float]:
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _x_axis(ticks: Iterable[float], x: Callable[[float], float], y: float, unit: str) -> list[str]:
    marks = [
        f'<path class="grid" d="M{x(tick):.1f} 0V{y}"/>'
        f'<text x="{x(tick):.1f}" y="{y + 16}" text-anchor="middle">{tick:g}</text>'
        for tick in ticks
    ]
    return [*marks, f'<text x="{WIDTH / 2}" y="{y + 32}" text-anchor="middle">{unit}</text>']


def _lane_names(names: Iterable[str]) -> list[str]:
    return [
        f'<text x="{LEFT - 8}" y="{lane * LANE + 16}" text-anchor="end">{escape(name)}</text>'
        for lane, name in enumerate(names)
    ]


def _dot(x: float, y: float, kind: str, title: str) -> str:
    place = f'cx="{x:.1f}" cy="{y:.1f}" r="4"'
    return f'<circle class="{kind}" {place}><title>{escape(title)}</title></circle>'


def _svg(width: int, height: float, *layers: list[str]) -> str:
    body = "".join(mark for layer in layers for mark in layer)
    size = f'width="{width}" height="{height + AXIS}"'
    return f'<div class="plot"><svg role="img" {size}>{body}</svg></div>'
