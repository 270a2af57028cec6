"""The work that every allocator is given."""

import random
from dataclasses import dataclass
from pathlib import Path

from common import FREED, TRACES, MiB, Workload, load

RANDOM_PATTERNS = ((1_000, 1), (10_000, 64), (1_000, 1024))  # allocations, and the largest size in MiB


@dataclass(frozen=True)
class Churn:
    """A fixed number of live blocks, replaced at random. Sizes are uniform in their logarithm."""

    name: str
    live: int
    largest: int

    def size(self, draw: random.Random) -> int:
        return round(256 * (self.largest / 256) ** draw.random())


CHURNS = (Churn("1,000 live", 1_000, 16 * MiB), Churn("100,000 live", 100_000, 64 << 10))


def recorded(more: list[Path]) -> list[Workload]:
    traces: dict[str, Workload] = {}
    for path in (*TRACES, *more):
        trace = load(path)
        if traces.setdefault(trace.name, trace) is not trace:
            raise ValueError(f"there is already a trace called {trace.name}; rename {path}")
    return list(traces.values())


def random_allocations(count: int, largest_mib: int) -> Workload:
    """The pattern of RMM's benchmark of this name, in which sizes almost never repeat."""
    draw = random.Random(count * largest_mib)
    events: list[tuple[int, int]] = []
    live: list[tuple[int, int]] = []
    made = used = peak = 0
    for _ in range(2 * count):
        size = draw.randint(1, largest_mib * MiB)
        if made < count and used + size < 16_000 * MiB and draw.random() < 0.73:
            events.append((made, size))
            live.append((made, size))
            made, used = made + 1, used + size
            peak = max(peak, used)
        elif live:
            slot, size = live.pop(draw.randrange(len(live)))
            events.append((slot, FREED))
            used -= size
    return Workload(f"random, {count:,} to {largest_mib:,} MiB", events, peak, [0] * len(events))
