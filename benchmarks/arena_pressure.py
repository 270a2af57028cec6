"""The arena at a tight limit, on eight streams, with a million blocks, and beside a busy thread.

    python benchmarks/arena_pressure.py [MORE TRACES...]

Exits with status 1 if a target is missed.
"""

import ctypes
import gc
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from common import TRACES, Allocate, Report, Workload, build_floor, load, medians, pairs, tight_limit

import cymempool as cm

STREAMS = 8
FEW, MANY = 1_000, 1_000_000


def replay(allocate: Allocate, events: Sequence[tuple[int, int]]) -> float:
    """Run a trace with one owning object for each allocation. Returns ns an event."""
    held: list[object] = [None] * (max(events)[0] + 1)
    began = time.perf_counter_ns()
    for slot, size in events:
        held[slot] = None if size < 0 else allocate(size)
    return (time.perf_counter_ns() - began) / len(events)


def at_the_limit(report: Report, workload: Workload) -> None:
    limit = tight_limit(workload)
    for name, device in (("device", 0), ("host", cm.HOST)):
        arena = cm.Arena(device, limit=limit)
        try:
            cold, warm = (replay(arena.allocate, workload.events) for _ in range(2))
            outcome, completed = f"completes, {cold:.0f} ns an event and then {warm:.0f}", True
        except cm.OutOfMemoryError as error:
            outcome, completed = str(error), False
        report.line(f"  {name} arena at 1.01 times the peak + 64 MiB: {outcome}", "completes", completed)


def footprint_on(streams: list[cm.Stream], workload: Workload, touch: Callable[[cm.Buffer], object]) -> int:
    """Each allocation goes to a stream drawn at random, and is freed there."""
    arena, choose = cm.Arena(0), random.Random(1).choice

    def allocate(size: int) -> cm.Buffer:
        buffer = arena.allocate(size, choose(streams))
        touch(buffer)
        return buffer

    replay(allocate, workload.events)
    for stream in streams:
        stream.synchronize()
    return arena.stats().peak_reserved


def on_many_streams(report: Report, workload: Workload) -> None:
    memset = ctypes.PyDLL("libcuda.so.1").cuMemsetD8Async
    memset.argtypes = (ctypes.c_uint64,) * 4

    def write(buffer: cm.Buffer) -> None:
        if buffer.size and memset(buffer.ptr, 1, min(buffer.size, 256), buffer.stream.handle):
            raise RuntimeError("cuMemsetD8Async failed")

    streams = [cm.Stream(0) for _ in range(STREAMS)]
    one = footprint_on(streams[:1], workload, write)
    for work, touch in (("no work", id), ("a small write to each block", write)):
        ratio = footprint_on(streams, workload, touch) / one
        report.line(
            f"  {STREAMS} streams with {work}: {ratio:.3f} times one stream's peak", "1.3", ratio <= 1.3
        )


def replace_at_random(allocate: Allocate, live: int) -> Callable[[], float]:
    """Fill `live` slots, and return a run that replaces blocks of up to 16 KiB at random: ns a pair."""
    draw = random.Random(live)
    held = [allocate(draw.randint(1, 16384)) for _ in range(live)]

    def run() -> float:
        steps = [(draw.randrange(live), draw.randint(1, 16384)) for _ in range(100_000)]
        began = time.perf_counter_ns()
        for slot, size in steps:
            held[slot] = allocate(size)
        return (time.perf_counter_ns() - began) / len(steps)

    return run


def with_a_million_blocks(report: Report, floor: Any) -> None:
    gc.disable()
    runs = {
        f"{name} {live}": replace_at_random(make(), live)
        for name, make in (("Arena", lambda: cm.Arena(0).allocate), ("floor", lambda: floor.allocate))
        for live in (FEW, MANY)
    }
    times = medians(runs)
    gc.enable()
    growth = {name: times[f"{name} {MANY}"] / times[f"{name} {FEW}"] for name in ("Arena", "floor")}
    report.line(
        "ns a pair by live blocks: " + ", ".join(f"{name}: {time:.0f}" for name, time in times.items())
    )
    report.line(
        f"  growth: Arena {growth['Arena']:.1f} times, floor {growth['floor']:.1f} times",
        "twice the floor's",
        growth["Arena"] <= 2 * growth["floor"],
    )


class MallocFigures(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    ]


def malloc_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocFigures
    figures = mallinfo2()
    return int(figures.uordblks + figures.hblkhd)


def host_records(report: Report, kind: str) -> None:
    """On the host arena, so that the driver's own bookkeeping for pages is left out."""
    allocate, held = getattr(cm.Arena(cm.HOST), kind), [None] * MANY
    before = malloc_bytes()
    for slot in range(MANY):
        held[slot] = allocate(1000)
    each = (malloc_bytes() - before) / MANY
    note = f", and a {sys.getsizeof(held[0])}-byte Python object" if kind == "allocate" else ""
    report.line(f"host records for each block of {kind}: {each:.1f} bytes{note}", "128", each <= 128)


def beside_a_busy_thread(report: Report) -> None:
    """Two busy Python threads share the GIL evenly. A path that dropped it would get far less than half."""
    arena, stream, stop = cm.Arena(0), cm.Stream(0), threading.Event()
    calls = {"default stream": arena.allocate, "own stream": lambda size: arena.allocate(size, stream)}
    runs = {name: partial(pairs, call, 3_000_000) for name, call in calls.items()}
    alone = medians(runs, 3)

    def spin() -> None:
        while not stop.is_set():
            pass

    threading.Thread(target=spin).start()
    beside = medians(runs, 3)
    stop.set()
    for name in runs:
        text = (
            f"1 MiB pair on the {name}: {alone[name]:.0f} ns alone, {beside[name]:.0f} beside a busy thread"
        )
        report.line(text, "about its half of the time", beside[name] <= 2.5 * alone[name])


def main() -> int:
    report = Report()
    on_one_stream = [trace for trace in map(load, TRACES) if not any(trace.streams)]
    for workload in [*on_one_stream, *(load(Path(path)) for path in sys.argv[1:])]:
        report.line(workload.name)
        at_the_limit(report, workload)
        on_many_streams(report, workload)
    with_a_million_blocks(report, build_floor())
    host_records(report, "allocate")
    host_records(report, "allocate_raw")
    beside_a_busy_thread(report)
    return report.missed


if __name__ == "__main__":
    sys.exit(main())
