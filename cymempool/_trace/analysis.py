"""Questions about a trace: what was live when, and how that changed over time."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cymempool._trace.events import ALLOCATE, FAILURE, FREE
from cymempool._trace.trace import Origin, Trace

UNKNOWN_LIBRARY = "unknown"
_TIME_STEPS = 600
_MAX_LAYERS = 7


class Holding(NamedTuple):
    """The live blocks of one origin."""

    library: str
    site: str
    size: int
    blocks: int


@dataclass(frozen=True)
class Timeline:
    """Bytes over time, thinned for drawing. Each value holds until the next time, and no peak is lost."""

    axis: str
    times: NDArray[np.float64]
    live: dict[str, NDArray[np.int64]]  # by library, the largest first
    reserved: NDArray[np.int64] | None


def live_blocks(trace: Trace, index: int) -> NDArray[np.void]:
    """Return the allocations that are live once event `index` has happened."""
    events = trace.events[: index + 1]
    blocks: NDArray[np.void] = events[(events["kind"] == ALLOCATE) & (events["partner"] > index)]
    return blocks


def holdings(trace: Trace, index: int) -> list[Holding]:
    """Return what is live once event `index` has happened, by library and call site, the largest first."""
    blocks = live_blocks(trace, index)
    counts = np.bincount(blocks["origin"])
    sizes = np.zeros(len(counts), np.int64)
    np.add.at(sizes, blocks["origin"], blocks["size"])
    return _merge([Holding(*trace.origins[i], int(sizes[i]), int(counts[i])) for i in np.flatnonzero(counts)])


def by_library(held: list[Holding]) -> list[Holding]:
    return _merge([holding._replace(site="") for holding in held])


def failures(trace: Trace) -> NDArray[np.intp]:
    """Return the indices of the requests that failed when the trace was recorded."""
    return np.flatnonzero(trace.events["kind"] == FAILURE)


def timeline(trace: Trace) -> Timeline:
    events = trace.events
    signs = (events["kind"] == ALLOCATE).astype(np.int8) - (events["kind"] == FREE)
    changes = events["size"] * signs
    shown = _events_to_draw(events, np.cumsum(changes))

    names = [origin.library or UNKNOWN_LIBRARY for origin in trace.origins]
    traffic: Counter[str] = Counter()
    for name, size in zip(names, np.bincount(events["origin"], changes.clip(0), len(names)), strict=True):
        traffic[name] += int(size)
    layers = [name for name, size in traffic.most_common() if size]
    if len(layers) > _MAX_LAYERS:
        kept, rest = layers[: _MAX_LAYERS - 1], f"{len(layers) - _MAX_LAYERS + 1} others"
        names, layers = [name if name in kept else rest for name in names], [*kept, rest]
    live = {}
    for layer in layers:
        belongs = np.array([name == layer for name in names])[events["origin"]]
        live[layer] = np.cumsum(changes * belongs)[shown]
    return Timeline(
        axis="seconds" if trace.timed else "events",
        times=events["time"][shown],
        live=dict(sorted(live.items(), key=lambda item: -item[1].max())),
        reserved=events["reserved"][shown] if trace.has_reserved else None,
    )


def _events_to_draw(events: NDArray[np.void], live: NDArray[np.int64]) -> list[int]:
    """Pick, from each step of time, the events with the most live and the most reserved, and the last."""
    times = events["time"]
    stops = np.unique(np.searchsorted(times, np.linspace(times[0], times[-1], _TIME_STEPS), side="right"))
    picked = set()
    for start, stop in zip([0, *stops], stops, strict=False):
        highest = live[start:stop].argmax(), events["reserved"][start:stop].argmax()
        picked |= {start + highest[0], start + highest[1], stop - 1}
    return sorted(map(int, picked))


def _merge(held: list[Holding]) -> list[Holding]:
    sizes: Counter[Origin] = Counter()
    blocks: Counter[Origin] = Counter()
    for holding in held:
        origin = Origin(holding.library or UNKNOWN_LIBRARY, holding.site)
        sizes[origin] += holding.size
        blocks[origin] += holding.blocks
    return [Holding(*origin, size, blocks[origin]) for origin, size in sizes.most_common()]
