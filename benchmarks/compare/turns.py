"""What a worker does in one turn. Every turn starts with an empty pool and gives its memory back."""

import gc
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from common import PASSES, MiB, Workload, tight_limit, varied_passes

from compare import c_table, driver
from compare.contenders import CONTENDERS, Contender
from compare.loops import Run, compile_loops, cut, repeat
from compare.results import Figures
from compare.workloads import Churn

SLOWEST_PASS = 1.0  # seconds, besides SLOWEST_EVENT for each event
SLOWEST_EVENT = 20e-6
SHORT_PASS_NS = 15e6  # A shorter pass is repeated more often.
PAIRS = 2_000  # to warm up, and for the percentile
PAIRS_NS = 4e6  # how long a timed batch lasts
STEPS = 4_000

_CORES = os.sched_getaffinity(0)
_compile_loops = cache(compile_loops)


class Session:
    """An open pool, the streams that it is used on, and the blocks that it holds."""

    def __init__(self, contender: Contender, streams: list[Any], limit: int | None) -> None:
        self.streams = streams or [contender.default_stream]
        self.held: list[object] = []
        began = time.perf_counter_ns()
        self.names = contender.open(limit)
        self.opening_ns = time.perf_counter_ns() - began
        call, switch = (contender.call_on_stream, contender.switch) if streams else (contender.call, "pass")
        self._loops = _compile_loops(call, switch, tuple(self.names))

    def run(self, loop: str, *arguments: object) -> Any:
        return self._loops[loop](*arguments, **self.names)

    def p99(self, loop: str, *arguments: object) -> float:
        times: list[int] = []
        self.run(f"{loop}_timing_each", *arguments, times)
        return float(np.percentile(times, 99))

    def vacate(self, slots: int) -> list[object]:
        """Free whatever is held, oldest slot first, and return that many empty slots."""
        for slot in range(len(self.held)):
            self.held[slot] = None
        self.held[:] = [None] * slots
        return self.held

    def replay(self, pieces: list[list[Run]], slots: int, events: int) -> float:
        """Return the ns an event of one pass."""
        held, elapsed, allowed = self.vacate(slots), 0, SLOWEST_PASS + SLOWEST_EVENT * events
        for runs in pieces:
            if elapsed > allowed * 1e9:
                raise TimeoutError(f"stopped, as a pass took over {allowed:.1f} s")
            elapsed += self.run("replay", held, runs, self.streams)
        return elapsed / events


def _plan(workload: Workload) -> tuple[list[list[Run]], int, int]:
    return cut(workload), max(workload.events)[0] + 1, len(workload.events)


class Turns:
    """The methods that the main process can call."""

    def __init__(self, name: str, workloads: list[Workload], *arguments: Any) -> None:
        driver.enter_context()
        self._contender = contender = CONTENDERS[name](*arguments)
        self._workloads = {workload.name: workload for workload in workloads}
        self._plans = {workload.name: _plan(workload) for workload in workloads}
        self._varied = {  # Made now, while the workers still work side by side.
            w.name: [(_plan(each), each.peak) for each in varied_passes(w)[1:]] for w in workloads
        }
        most = max(max(workload.streams) + 1 for workload in workloads)
        self._streams = {
            "default": [],
            "own": [contender.own_stream() for _ in range(most)],
            "foreign": [contender.wrap(driver.ForeignStream())],
        }
        with self._session("default", pinned=False) as session:  # to keep one-time work out of a cold pass
            session.run("pairs", MiB, 1, session.streams[0])
        gc.freeze()  # Allocators collect garbage when they run out, and need not look through the workloads.

    @contextmanager
    def _session(self, kind: str, limit: int | None = None, pinned: bool = True) -> Iterator[Session]:
        """Timed turns are all pinned to the same core, since one core can be much slower than another."""
        os.sched_setaffinity(0, {max(_CORES)} if pinned else _CORES)
        session = Session(self._contender, self._streams[kind], limit)
        try:
            yield session
        finally:
            session.vacate(0)
            session.names.clear()
            driver.synchronize()
            self._contender.close()

    def describe(self) -> tuple[str, str]:
        return self._contender.version, self._contender.why_no_limit

    def trace(self, name: str, kind: str, with_p99: bool) -> Figures:
        pieces, slots, events = plan = self._plans[name]
        peak = self._workloads[name].peak
        with self._session(kind) as session:
            figures = {"cold": [session.replay(*plan) + session.opening_ns / events]}
            figures |= self._footprint("cold_peak_reserved", peak)
            figures["warm"] = [session.replay(*plan) for _ in range(PASSES - 1)]
            figures |= self._footprint("peak_reserved", peak)
            if figures["warm"][-1] * events < SHORT_PASS_NS:
                figures["warm"] += [session.replay(*plan) for _ in range(3)]
            if with_p99:
                runs = [run for piece in pieces for run in piece]
                figures["p99"] = repeat(
                    lambda: session.p99("replay", session.vacate(slots), runs, session.streams), 1, 3, 0.05
                )
            return figures

    def varied(self, name: str, kind: str) -> Figures:
        passes = [(self._plans[name], self._workloads[name].peak), *self._varied[name]]
        with self._session(kind) as session:
            for plan, _ in passes:
                session.replay(*plan)
                figures = self._footprint("varied_peak_reserved", max(peak for _, peak in passes))
            return figures

    def _footprint(self, measure: str, peak: int) -> Figures:
        reserved = self._contender.peak_reserved()
        return {} if reserved is None else {measure: [reserved / peak]}

    def pair(self, kind: str) -> Figures:
        with self._session(kind) as session:
            stream = session.streams[0]
            session.run("pairs", MiB, 1, stream)
            count = max(PAIRS, round(PAIRS_NS * PAIRS / session.run("pairs", MiB, PAIRS, stream)))
            return {
                "warm": repeat(lambda: session.run("pairs", MiB, count, stream) / count, 2, 5, 0.02),
                "p99": [session.p99("pairs", MiB, PAIRS, stream)],
            }

    def churn(self, churn: Churn) -> Figures:
        draw = random.Random(churn.live)

        def steps() -> list[Run]:
            return [(0, [(draw.randrange(churn.live), churn.size(draw)) for _ in range(STEPS)])]

        fill = [(slot, churn.size(draw)) for slot in range(churn.live)]
        pieces = cut(Workload(churn.name, fill, 0, [0] * churn.live))
        with self._session("default") as session:
            session.replay(pieces, churn.live, churn.live)
            held, streams = session.held, session.streams
            return {
                "warm": repeat(lambda: session.run("replay", held, steps(), streams) / STEPS, 4, 16, 0.1)[1:],
                "p99": [session.p99("replay", held, steps(), streams)],
            }

    def try_limit(self, name: str, kind: str, limit: int) -> int | None:
        """Return the limit, or what was reserved if that is more, or None if a pass runs out of memory."""
        with self._session(kind, limit, pinned=False) as session:
            if not self._passes(session, name, 1):
                return None
            return max(limit, self._contender.peak_reserved() or 0)

    def tight(self, name: str, kind: str) -> Figures:
        with self._session(kind, tight_limit(self._workloads[name])) as session:
            times = self._passes(session, name, 2)
        return {
            measure: [time] for measure, time in zip(("cold_at_limit", "warm_at_limit"), times, strict=False)
        }

    def _passes(self, session: Session, name: str, count: int) -> list[float]:
        """Time passes until one runs out of memory. Near its limit an allocator may take its time."""
        pieces, slots, events = self._plans[name]
        runs, times = [run for piece in pieces for run in piece], []
        try:
            for _ in range(count):
                times.append(session.run("replay", session.vacate(slots), runs, session.streams) / events)
        except Exception as error:
            if not self._contender.is_out_of_memory(error):
                raise
        return times

    def c_table_streams(self, name: str | None) -> Figures:
        """Replay a trace, or else the pair, on each kind of stream."""
        return c_table.on_each_kind(self._fresh_table, self._workloads[name] if name else c_table.PAIRS)

    def c_table_threads(self, trace: bool) -> Figures:
        return c_table.on_many_threads(self._fresh_table, c_table.sample() if trace else c_table.PAIRS)

    def capture_check(self) -> Figures:
        os.sched_setaffinity(0, _CORES)
        return c_table.capture_check()

    @contextmanager
    def _fresh_table(self) -> Iterator[object]:
        with self._session("default", pinned=False):
            yield self._contender.pool.c_table()

    def timer(self) -> float:
        """What timing a single event adds to it."""
        times: list[int] = []
        compile_loops("None", "pass", ())["pairs_timing_each"](0, PAIRS, None, times)
        return float(np.median(times))

    def device(self) -> tuple[str, int]:
        return driver.version(), driver.free_and_total_memory()[0]
