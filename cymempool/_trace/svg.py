"""Draws the page's chart as inline SVG, so that a page needs no plotting library."""

import math
from collections.abc import Iterator
from html import escape

import numpy as np
from numpy.typing import NDArray

from cymempool._base.sizes import format_size
from cymempool._trace.chart import LAYER_COLOURS, axis_unit
from cymempool._trace.profile import Timeline

_WIDTH, _HEIGHT = 960, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 936, 28, 334
_HOVER_STRIPS = 110


class _Axes:
    def __init__(self, duration: float, top: int) -> None:
        self.duration = duration or 1e-6
        self.top = max(top, 1) * 1.06

    def x(self, time: float) -> float:
        # The last state lasts no time, so it is given a margin to be seen in.
        return round(float(_LEFT + time / self.duration * (_RIGHT - _LEFT - 8)), 1)

    def y(self, size: float) -> float:
        return round(float(_BOTTOM - size / self.top * (_BOTTOM - _TOP)), 1)

    def steps(self, times: NDArray[np.float64], sizes: NDArray[np.int64]) -> str:
        moves = "".join(f"H{self.x(time)}V{self.y(size)}" for time, size in zip(times, sizes, strict=True))
        return f"M{_LEFT} {_BOTTOM}{moves}H{_RIGHT}"


def render_chart(drawn: Timeline) -> str:
    """Return a figure element: the chart and its legend."""
    top, (peak_time, peak_size) = drawn.top, drawn.peak
    axes = _Axes(drawn.times[-1], top)
    shapes = list(_grid(axes, drawn.axis, top))
    legend = []

    stacked = np.zeros(len(drawn.times), np.int64)
    for (library, sizes), colour in zip(drawn.live.items(), LAYER_COLOURS, strict=False):
        stacked = stacked + sizes
        shapes.insert(0, f'<path fill="{colour}" d="{axes.steps(drawn.times, stacked)}V{_BOTTOM}z"/>')
        legend.append(f'<li><i style="background:{colour}"></i>live: {escape(library)}</li>')
    if drawn.reserved is not None:
        shapes.append(f'<path class="reserved" d="{axes.steps(drawn.times, drawn.reserved)}"/>')
        legend.append('<li><i class="reserved"></i>reserved</li>')
    if drawn.on_host is not None:
        shapes.append(f'<path class="host" d="{axes.steps(drawn.times, drawn.on_host)}"/>')
        legend.append('<li><i class="host"></i>on the host</li>')
    if failed := {axes.x(time) for time in drawn.failures}:
        lines = "".join(f"M{x} {_TOP}V{_BOTTOM}" for x in sorted(failed))
        shapes.append(f'<path class="failure" d="{lines}"/>')
        legend.append('<li><i class="failure"></i>failed request</li>')
    peak_x = axes.x(peak_time)
    shapes.append(f'<circle class="peak" cx="{peak_x}" cy="{axes.y(peak_size)}" r="4.5"/>')
    legend.append('<li><i class="peak"></i>peak</li>')
    shapes += _hover_strips(axes, drawn, stacked)

    return (
        f'<figure><div class="scroll"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Memory over time, with a peak of {format_size(peak_size)} live">'
        f"{''.join(shapes)}</svg></div><figcaption><ul>{''.join(legend)}</ul></figcaption></figure>"
    )


def _grid(axes: _Axes, time_unit: str, top: int) -> Iterator[str]:
    unit_name, unit = axis_unit(top)
    for tick in _ticks(axes.top / unit):
        y = axes.y(tick * unit)
        yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{tick:,.10g}</text>'
    for tick in _ticks(axes.duration):
        yield f'<text x="{axes.x(tick)}" y="{_BOTTOM + 20}" text-anchor="middle">{tick:,.10g}</text>'
    yield f'<text x="{_LEFT - 8}" y="{_TOP - 12}" text-anchor="end">{unit_name}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{time_unit}</text>'


def _ticks(end: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(end / 7))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if end / (power * factor) <= 7)
    return [step * count for count in range(int(end / step) + 1)]


def _hover_strips(axes: _Axes, drawn: Timeline, total: NDArray[np.int64]) -> Iterator[str]:
    """Yield strips whose tooltips give the figures at the highest point under them."""
    edges = np.linspace(0, axes.duration, _HOVER_STRIPS + 1)
    reached = np.searchsorted(drawn.times, edges, side="right")
    for left, right, start, stop in zip(edges, edges[1:], reached, reached[1:], strict=False):
        if stop == 0:
            continue
        first = max(int(start) - 1, 0)
        point = first + total[first:stop].argmax()
        lines = [
            f"{max(drawn.times[point], left):,.6g} {drawn.axis}",
            f"live: {format_size(int(total[point]))}",
        ]
        lines += [f"  {library}: {format_size(int(sizes[point]))}" for library, sizes in drawn.live.items()]
        if drawn.reserved is not None:
            lines.append(f"reserved: {format_size(int(drawn.reserved[point]))}")
        if drawn.on_host is not None:
            lines.append(f"on the host: {format_size(int(drawn.on_host[point]))}")
        tooltip = escape("\n".join(lines))
        yield (
            f'<rect class="strip" x="{axes.x(left)}" y="{_TOP}" width="{axes.x(right) - axes.x(left):.1f}" '
            f'height="{_BOTTOM - _TOP}"><title>{tooltip}</title></rect>'
        )
