"""Times the loops of c_table.c, on each kind of stream and on several threads."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from common import FREED, MiB, Workload, load

import cymempool as cm
from compare import driver
from compare.loops import repeat
from compare.results import PAIR, STREAM_KINDS, THREADS, Figures, on_threads
from cymempool._trace.read import SAMPLE

PAIRS = Workload(PAIR, [(0, MiB), (0, FREED)] * 500, MiB, [0] * 1000)
_SAMPLE_NS = 10e6  # long enough to hide how unevenly the threads start
_SPARE_SLOTS = 16  # on each side of a thread's pointers, so that nobody reads the cache lines that it writes

FreshTable = Callable[[], AbstractContextManager[object]]
Loop = Callable[..., int]  # still needs the passes, the count of missing threads, and its span


def sample() -> Workload:
    """A real trace that fits a device once for each thread."""
    return load(SAMPLE)


def on_each_kind(fresh_table: FreshTable, workload: Workload) -> Figures:
    count = max(workload.streams) + 1
    figures = {}
    for kind in STREAM_KINDS[count > 1 :]:  # There is only one default stream.
        figures[kind] = _replay(fresh_table, workload, [[_stream(kind) for _ in range(count)]])
    return figures


def on_many_threads(fresh_table: FreshTable, workload: Workload) -> Figures:
    return {
        on_threads(count): _replay(fresh_table, workload, [[_stream("own")] for _ in range(count)])
        for count in (1, THREADS)
    }


def capture_check() -> Figures:
    streams = [cm.Stream(0) for _ in range(THREADS)]
    is_capturing = driver.library().cuStreamIsCapturing
    loops: list[Loop] = [partial(_compiled().ask, is_capturing, c_void_p(s.handle)) for s in streams]
    return {on_threads(count): _time(loops[:count], 1, 10_000) for count in (1, THREADS)}


def _stream(kind: str) -> Any:
    return {"default": cm.Stream.default, "own": cm.Stream, "foreign": driver.ForeignStream}[kind]()


@cache
def _compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        compiler = ["cc", "-O2", "-shared", "-fPIC", f"-I{cm.get_include()}"]
        subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-o", f"{folder}/loops.so"], check=True)
        return ctypes.CDLL(f"{folder}/loops.so")


def _events(workload: Workload) -> Any:
    """The events as C reads them, with frees added for what the workload leaves live."""
    rows = [(*event, stream) for event, stream in zip(workload.events, workload.streams, strict=True)]
    last = {row[0]: row for row in rows}
    rows += [(slot, FREED, stream) for slot, size, stream in last.values() if size >= 0]
    return np.array(rows, np.int64)


def _replay(fresh_table: FreshTable, workload: Workload, streams_by_thread: list[list[Any]]) -> list[float]:
    events = _events(workload)
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    with fresh_table() as capsule:
        table = c_void_p(pointer_of(capsule, b"cymempool.allocator"))
        loops: list[Loop] = []
        for streams in streams_by_thread:
            held = byref((c_void_p * (int(events[:, 0].max()) + 1 + 2 * _SPARE_SLOTS))(), 8 * _SPARE_SLOTS)
            handles = (c_void_p * len(streams))(*(stream.handle for stream in streams))
            loops.append(
                partial(_compiled().replay, table, events.ctypes, c_size_t(len(events)), held, handles)
            )
        return _time(loops, len(events), 1)


def _time(loops: list[Loop], events: int, least_passes: int) -> list[float]:
    """Run each loop on its own thread. Returns the wall time over the events of all threads, warm."""
    with ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=driver.enter_context)) for _ in loops
        ]

        def run(passes: int) -> int:
            missing, spans = c_int(len(loops)), [(c_int64 * 2)() for _ in loops]
            calls = [
                thread.submit(loop, c_size_t(passes), byref(missing), span)
                for thread, loop, span in zip(threads, loops, spans, strict=True)
            ]
            if status := max((call.result() for call in calls), key=abs):
                raise RuntimeError(f"a call from C failed with status {status}")
            return int(max(span[1] for span in spans) - min(span[0] for span in spans))

        run(least_passes)
        passes = least_passes
        for _ in range(4):  # Early runs are slow, so the first estimates are too low.
            passes = max(passes, round(passes * _SAMPLE_NS / run(passes)))
        return repeat(lambda: run(passes) / (passes * events * len(loops)), 2, 7, 0.08)
