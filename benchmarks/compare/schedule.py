"""The order of a run. Workers start together, and then only one works while anything is timed."""

import math
import platform
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import Workload
from worker import Worker, WorkerError

from compare.limits import Room, smallest_limit
from compare.results import (
    ARENA,
    BASELINE,
    CAPTURE_CHECK,
    CUPY,
    EXPANDABLE,
    FLOOR,
    HOST_ARENA,
    MEMPOOL,
    PAIR,
    SLABS,
    STREAM_KINDS,
    THREADS_TRACE,
    Results,
    on_stream,
)
from compare.turns import Turns
from compare.workloads import CHURNS, RANDOM_PATTERNS, random_allocations
from cymempool._driver.device import device_count, device_name

ROUNDS = 3
TRACE_FOR_EACH_STREAM = "resnet_train"
_MAIN = (ARENA, BASELINE, CUPY, EXPANDABLE, FLOOR)  # They get the repeats and rows that are too slow for all.
_SPARE = 512 << 20  # beyond its limit, for each attempt: some allocators overshoot


def compare(run: "Run", destination: Path) -> Results:
    """Measure each part, and save the results after it, or when it is interrupted."""
    if not device_count():
        raise OSError("the comparison needs a GPU; --from renders an earlier run without one")
    try:
        for part in run.parts():
            began = time.monotonic()
            try:
                part()
                run.results.seconds[part.__name__] = round(time.monotonic() - began, 1)
                print(f"{part.__name__}: {run.results.seconds[part.__name__]} s", file=sys.stderr)
            finally:
                if run.results.traces:  # A run that never began does not replace an earlier one.
                    run.results.save(destination)
    finally:
        for worker in run.workers.values():
            worker.stop()
    return run.results


def _stream_kind(trace: Workload) -> str:
    return "own" if max(trace.streams) else "default"


class Run:
    def __init__(
        self, traces: list[Workload], names: list[str], baseline: Path | None, traces_only: bool
    ) -> None:
        self.results = Results(traces_only=traces_only)
        self._paths = {name: baseline if name == BASELINE else None for name in names}
        self.workers: dict[str, Worker] = {}
        self._traces = traces
        self._patterns = [random_allocations(*pattern) for pattern in RANDOM_PATTERNS]
        self._limited: list[str] = []  # the allocators that can be given a limit
        self._failed: set[tuple[str, str]] = set()

    def parts(self) -> list[Callable[[], None]]:
        parts = [self.start, self.traces, self.tight, self.varied]
        if not self.results.traces_only:
            parts += [self.pairs, self.stream_kinds, self.c_table]
            parts += [self.find_limits, self.patterns, self.churns]
        return parts

    def _note_gap(self, name: str, work: str, reason: object) -> None:
        self._failed.add((name, work))
        self.results.gaps.append({"allocator": name, "work": work, "reason": str(reason)})
        print(f"  {name}, {work}: {reason}", file=sys.stderr)

    def _ask(self, name: str, work: str, turn: str, *arguments: object) -> Any:
        """Return None if the worker cannot do this work, which it is then not asked again."""
        if name not in self.workers or (name, work) in self._failed:
            return None
        try:
            return self.workers[name].ask(turn, *arguments)
        except WorkerError as error:
            self._note_gap(name, work, error)
            return None

    def _each(self, work: str, turn: str, *arguments: object, among: Iterable[str] | None = None) -> None:
        for name in self.workers if among is None else among:
            if name != HOST_ARENA or work == PAIR:
                self.results.add(work, name, self._ask(name, work, turn, *arguments))

    def _show(self, trace: Workload, *measures: str) -> None:
        for measure in measures:
            figures = ((name, self.results.median(trace.name, name, measure)) for name in self.workers)
            text = ", ".join(f"{name} {figure:.4g}" for name, figure in figures if not math.isnan(figure))
            print(f"  {trace.name}, {measure}: {text}", file=sys.stderr)

    def start(self) -> None:
        results, workloads = self.results, self._traces + self._patterns
        self.workers = {name: Worker(path) for name, path in self._paths.items()}

        def load(name: str) -> None:
            self.workers[name].load(Turns, name, workloads, *filter(None, [self._paths[name]]))

        with ThreadPoolExecutor(len(self.workers)) as threads:
            loading = {name: threads.submit(load, name) for name in self.workers}
        for name, outcome in loading.items():
            if error := outcome.exception():
                self._note_gap(name, "everything", error)
                self.workers.pop(name).stop()
                continue
            results.versions[name], why_no_limit = self.workers[name].ask("describe")
            if why_no_limit:
                self._note_gap(name, "smallest limit", why_no_limit)
            elif name not in (FLOOR, HOST_ARENA, BASELINE, SLABS):
                self._limited.append(name)
        if ARENA not in self.workers:
            raise OSError(f"the arena's worker did not start: {loading[ARENA].exception()}")
        cuda, self._free_memory = self.workers[ARENA].ask("device")
        results.machine = {"GPU": device_name(0), "CUDA": cuda, "Python": platform.python_version()}
        results.timer_ns = self.workers[ARENA].ask("timer")
        for trace in self._traces:
            facts = {"events": len(trace.events), "peak_live": trace.peak, "streams": max(trace.streams) + 1}
            results.traces[trace.name] = facts

    def pairs(self) -> None:
        for kind in STREAM_KINDS * ROUNDS:
            self._each(on_stream(PAIR, kind), "pair", kind)

    def traces(self) -> None:
        """In rounds, so that a slow spell of the machine falls on every allocator in the targets."""
        for trace in self._traces:
            kind = _stream_kind(trace)
            self._each(trace.name, "trace", trace.name, kind, False)
            again = dict.fromkeys([*_MAIN, self.results.best_peer(trace.name, "warm")[1]])
            for number in range(1, ROUNDS):
                self._each(trace.name, "trace", trace.name, kind, number == 1, among=again)
            self._show(trace, "cold", "warm", "peak_reserved")

    def tight(self) -> None:
        for trace in self._traces:
            for name in (ARENA, EXPANDABLE):
                work = f"{trace.name}, at the tight limit"
                figures = self._ask(name, work, "tight", trace.name, _stream_kind(trace))
                self.results.add(trace.name, name, figures)
                if figures is not None and len(figures) < 2:
                    self._note_gap(name, work, f"pass {len(figures) + 1} ran out of memory")
            self._show(trace, "warm_at_limit")

    def varied(self) -> None:
        """In turn, though nothing is timed: with no limit, one allocator may take the whole device."""
        for trace in self._traces:
            for name in self.workers:
                if self.results.samples(trace.name, name, "peak_reserved"):
                    work = f"{trace.name}, with varied sizes"
                    figures = self._ask(name, work, "varied", trace.name, _stream_kind(trace))
                    self.results.add(trace.name, name, figures)
            self._show(trace, "varied_peak_reserved")

    def stream_kinds(self) -> None:
        for kind in STREAM_KINDS[1:]:
            self._each(on_stream(TRACE_FOR_EACH_STREAM, kind), "trace", TRACE_FOR_EACH_STREAM, kind, False)

    def patterns(self) -> None:
        for pattern in self._patterns:
            self._each(pattern.name, "trace", pattern.name, "default", False)

    def churns(self) -> None:
        few, many = CHURNS
        self._each(few.name, "churn", few)
        self._each(many.name, "churn", many, among=_MAIN)

    def c_table(self) -> None:
        def measure(work: str, name: str, turn: str, *arguments: object) -> None:
            self.results.add(work, name, self._ask(name, f"{work} from C", turn, *arguments), "c_table")

        for name in (ARENA, MEMPOOL):
            measure(PAIR, name, "c_table_streams", None)
            for trace in self._traces:
                if name == ARENA or trace.name == TRACE_FOR_EACH_STREAM:
                    measure(trace.name, name, "c_table_streams", trace.name)
            measure(PAIR, name, "c_table_threads", False)
        measure(THREADS_TRACE, ARENA, "c_table_threads", True)
        self.results.add(CAPTURE_CHECK, FLOOR, self._ask(ARENA, CAPTURE_CHECK, "capture_check"), "c_table")

    def find_limits(self) -> None:
        room = Room(self._free_memory - 2 * _SPARE)

        def search(position: int, name: str) -> None:
            first = position % len(self._traces)  # They do not all want the largest trace's room at once.
            for trace in self._traces[first:] + self._traces[:first]:
                try:
                    self._find_limit(name, trace, room)
                except WorkerError as error:
                    self._note_gap(name, f"{trace.name}, smallest limit", error)

        with ThreadPoolExecutor(len(self._limited)) as threads:
            list(threads.map(search, range(len(self._limited)), self._limited))

    def _find_limit(self, name: str, trace: Workload, room: Room) -> None:
        needed: dict[int, int | None] = {}

        def completes(limit: int) -> bool:
            with room.taken(limit + _SPARE):
                needed[limit] = self.workers[name].ask("try_limit", trace.name, _stream_kind(trace), limit)
            return needed[limit] is not None

        limit = smallest_limit(trace.peak, self.results.median(trace.name, name, "peak_reserved"), completes)
        if limit is None:
            raise WorkerError(f"ran out of memory even at {max(needed) / trace.peak:.1f} times the peak")
        figures = {"limit_set": [limit / trace.peak], "smallest_limit": [(needed[limit] or 0) / trace.peak]}
        self.results.add(trace.name, name, figures)
