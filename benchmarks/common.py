"""What the benchmarks share: the traces, the floor, the timing, and the table of results."""

import functools
import gc
import importlib
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cymempool as cm
from cymempool._driver.device import device_name
from cymempool._trace.events import ALLOCATE, FREE
from cymempool._trace.read import choose_trace, read_traces

FOLDER = Path(__file__).parent
TRACES = sorted((FOLDER / "traces").glob("*.csv.gz"))
MiB = 1 << 20
FREED = -1
PASSES = 3  # over a trace, on one pool, for its footprint
VARIATION = 0.05

Allocate = Callable[[int], object]


class Workload(NamedTuple):
    name: str
    events: list[tuple[int, int]]  # a slot, and the size to allocate into it or FREED
    peak: int
    streams: list[int]  # the number of each event's stream; a free has that of its allocation


def load(path: Path) -> Workload:
    trace = choose_trace(read_traces(path))
    events: list[tuple[int, int]] = []
    streams: list[int] = []
    slots: dict[int, int] = {}  # by the index of the allocation
    vacated: list[int] = []
    rows = trace.events[["kind", "partner", "size", "stream"]].tolist()
    for index, (kind, partner, size, stream) in enumerate(rows):
        if kind == ALLOCATE:
            slots[index] = vacated.pop() if vacated else len(slots)
            events.append((slots[index], size))
            streams.append(stream)
        elif kind == FREE:
            vacated.append(slots.pop(partner))
            events.append((vacated[-1], FREED))
            streams.append(rows[partner][3])
    if not trace.peak_used:
        raise ValueError(f"{path} allocates nothing")
    return Workload(path.name.partition(".")[0], events, trace.peak_used, streams)


def varied_passes(workload: Workload, keep_equal: bool = True) -> list[Workload]:
    """The workload, and then later passes in which each size is up to 5% smaller or larger.

    Sizes that were equal stay equal within a pass, as when a program's shapes change, unless told otherwise.
    """
    draw, passes = random.Random(0), [workload]

    def vary(size: int) -> int:
        return round(size * draw.uniform(1 - VARIATION, 1 + VARIATION))

    while len(passes) < PASSES:
        new_size = functools.cache(vary) if keep_equal else vary
        events: list[tuple[int, int]] = []
        live: dict[int, int] = {}
        used = peak = 0
        for slot, size in workload.events:
            if size == FREED:
                used -= live.pop(slot)
            else:
                size = live[slot] = new_size(size)
                used += size
                peak = max(peak, used)
            events.append((slot, size))
        passes.append(workload._replace(events=events, peak=peak))
    return passes


def tight_limit(workload: Workload) -> int:
    return int(1.01 * workload.peak) + 64 * MiB


def build_floor() -> Any:
    """Compile floor.pyx as the library's own modules are, and return its allocator."""
    with tempfile.TemporaryDirectory() as folder:
        source = f"{folder}/floor.c"
        cython = [sys.executable, "-m", "cython", "-3", "-X", "binding=False", "--module-name", "floor"]
        subprocess.run([*cython, FOLDER / "floor.pyx", "-o", source], check=True)
        compiler = ["cc", "-O2", "-DNDEBUG", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        subprocess.run([*compiler, source, "-o", f"{folder}/floor.so"], check=True)
        sys.path.insert(0, folder)
        return importlib.import_module("floor").Floor()


def pairs(allocate: Allocate, count: int = 200_000) -> float:
    """Allocate and drop 1 MiB, over and over. Returns ns a pair."""
    began = time.perf_counter_ns()
    for _ in range(count):
        allocate(MiB)
    return (time.perf_counter_ns() - began) / count


def medians(runs: dict[str, Callable[[], float]], repeats: int = 7) -> dict[str, float]:
    """Time the runs in turn, so that a slow spell of the machine falls on all of them."""
    gc.collect()
    rounds = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


class Report:
    """Prints figures as they come, and remembers whether any missed its target."""

    def __init__(self) -> None:
        device = device_name(0) if cm.device_count() else "No GPU"
        print(f"{device}, Python {sys.version.split()[0]}, {cm.build_info}")
        self.missed = False

    def line(self, text: str, target: str = "", met: bool = True) -> None:
        print(text + (f"  [{target}: {'met' if met else 'MISSED'}]" if target else ""), flush=True)
        self.missed |= not met
