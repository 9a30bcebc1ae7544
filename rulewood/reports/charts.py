"""Chart data and pixel geometry. The `render_chart` macro of components.html draws a chart as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple, Self

_TARGET_TICK_INTERVALS = 5


@dataclass(frozen=True)
class ChartAxis:
    """A linear axis that spans from its first tick to its last."""

    title: str
    ticks: Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1)
    is_percent: bool = True

    @classmethod
    def from_values(cls, title: str, values: Iterable[float], is_percent: bool = False) -> Self:
        """Create an axis whose ticks cover `values`, with a step of 1, 2 or 5 times a power of ten."""
        low, *_, high = sorted(2 * (list(values) or [0.0]))
        raw_step = (high - low or abs(high) or 1) / _TARGET_TICK_INTERVALS
        magnitude = 10.0 ** math.floor(math.log10(raw_step))
        step = magnitude * next(
            multiplier for multiplier in (1, 2, 5, 10) if multiplier * magnitude >= raw_step * 0.8
        )
        first_tick = math.floor(low / step)
        return cls(
            title,
            [n * step for n in range(first_tick, max(math.ceil(high / step), first_tick + 1) + 1)],
            is_percent,
        )

    def format_label(self, value: float) -> str:
        """Format `value` as a percentage, or with the SI prefix that suits the largest tick."""
        if self.is_percent:
            return f"{value * 100:.3g}%"
        max_magnitude = max(map(abs, self.ticks))
        divisor, suffix = next(
            (unit for unit in [(1e9, "G"), (1e6, "M"), (1e3, "k")] if max_magnitude >= 10 * unit[0]), (1, "")
        )
        return f"{value / divisor:,.6g}{suffix}" if value else "0"

    def normalize_value(self, value: float) -> float:
        """Scale `value` so that the first tick is 0 and the last is 1."""
        return (value - self.ticks[0]) / ((self.ticks[-1] - self.ticks[0]) or 1)


class ChartSeries(NamedTuple):
    """A sequence of (x, y) points. An empty `name` omits the series from the legend."""

    name: str
    points: Sequence[tuple[float, float]]
    shape: Literal["line", "marked", "dots", "bars"] = "line"


@dataclass(frozen=True)
class Chart:
    """A chart's axes and series, with its size and plot area in SVG pixels."""

    title: str
    caption: str
    x_axis: ChartAxis
    y_axis: ChartAxis
    series: Sequence[ChartSeries]
    has_diagonal: bool = False

    width: ClassVar[int] = 360
    height: ClassVar[int] = 336
    left: ClassVar[int] = 58
    right: ClassVar[int] = 342
    top: ClassVar[int] = 8
    bottom: ClassVar[int] = 292

    def to_pixel_x(self, x: float) -> float:
        """Convert a value on the x axis to an SVG coordinate."""
        return round(self.left + self.x_axis.normalize_value(x) * (self.right - self.left), 1)

    def to_pixel_y(self, y: float) -> float:
        """Convert a value on the y axis to an SVG coordinate, which increases downward."""
        return round(self.bottom - self.y_axis.normalize_value(y) * (self.bottom - self.top), 1)

    def format_polyline_points(self, series: ChartSeries) -> str:
        """Format `series` as the `points` attribute of an SVG polyline."""
        return " ".join(f"{self.to_pixel_x(x)},{self.to_pixel_y(y)}" for x, y in series.points)

    def compute_bar_width(self, series: ChartSeries) -> float:
        """Return the bar width in pixels: 85% of the smallest gap between adjacent points."""
        gaps = (
            self.to_pixel_x(right[0]) - self.to_pixel_x(left[0]) for left, right in pairwise(series.points)
        )
        return round(0.85 * min(gaps, default=40), 1)
