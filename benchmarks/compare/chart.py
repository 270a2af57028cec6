"""A run as one picture: a panel for each measure, with a bar for each allocator's mean over the traces."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from compare.results import ARENA, BASELINE, FLOOR, HOST_ARENA, MEMPOOL, SLABS, Results

_COLOURS = {ARENA: "#0b6fc2", SLABS: "#7db7e8", MEMPOOL: "#7db7e8"}
_PEER_COLOUR = "#b4b9bf"
_PANELS = (  # the measure, its title, where a bar starts, and a figure's label
    ("warm", "Time from Python:\nns for an allocation or a free", 0, lambda value: f"{value:,.0f}"),
    ("peak_reserved", "Memory reserved\nbeyond the peak in use", 1, lambda value: f"{value - 1:.0%}"),
    ("smallest_limit", "Smallest limit,\nbeyond the peak in use", 1, lambda value: f"{value - 1:.1%}"),
)


def render_chart(results: Results, path: Path) -> None:
    names = [name for name in results.versions if name not in (FLOOR, HOST_ARENA, BASELINE)]
    settings = {"font.size": 9, "svg.hashsalt": "comparison", "text.parse_math": False}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(9.5, 1 + 0.28 * len(names)), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for panel, (measure, title, start, label) in zip(panels, _PANELS, strict=True):
            panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
            figures = {name: [results.median(t, name, measure) for t in results.traces] for name in names}
            _draw(panel, figures, start, label)
        panels[0].invert_yaxis()
        caption = f"Geometric means of {len(results.traces)} traces. Shorter is better."
        figure.supxlabel(f"{caption} {results.machine['GPU']}", size=8)
        figure.savefig(path, metadata={"Date": None})


def _draw(panel: Any, figures: dict[str, list[float]], start: float, label: Callable[[float], str]) -> None:
    lengths, texts = [], []
    for each in figures.values():
        known = [value for value in each if not math.isnan(value)]
        mean = statistics.geometric_mean(known) if known else start
        some = f", on {len(known)} traces" if len(known) < len(each) else ""
        lengths.append(mean - start)
        texts.append(f"{label(mean)} (worst {label(max(known))}{some})" if known else "not measured")
    names = [f"cymempool {name}" if name in _COLOURS else name for name in figures]
    bars = panel.barh(names, lengths, 0.72, color=[_COLOURS.get(name, _PEER_COLOUR) for name in figures])
    for name, text in zip(figures, panel.bar_label(bars, texts, padding=2, fontsize=8), strict=True):
        text.set_fontweight("bold" if name == ARENA else "normal")
    panel.set(xlim=(0, 2 * max(lengths, default=0) or 1), xticks=[])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
