"""One thread captures on a stream while another frees on it and trims, which can crash the driver."""

import contextlib
import importlib.util
import threading

import pytest

import cymempool as cm
from cymempool.integrations import _cupy_hooks as announcements
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import foreign_stream
from tests.support.processes import finish, start_python

CAPTURES = {
    "cymempool": """
        pool, stream = cm.Arena(0), cm.Stream(0)
        handle = stream.handle
        target = cm.Arena(0).allocate(256)

        def work(context):
            for _ in range(20):
                driver.fill(target.ptr, 256, 1, handle)

        def capture():
            cm.ops.with_context(work).graph(stream).close()
    """,
    "torch": """
        cm.install(libraries=["torch"])
        import torch

        stream, target = torch.cuda.Stream(), torch.zeros(256, device="cuda").add_(1)
        pool, handle = cm.get_device_pool(0), stream.cuda_stream

        def capture():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(capture_error_mode="thread_local")
                for _ in range(20):
                    target.add_(1)
                graph.capture_end()
    """,
    "cupy": """
        cm.install(libraries=["cupy"])
        import cupy

        stream, target = cupy.cuda.Stream(non_blocking=True), cupy.empty(256, "u1")
        pool, handle = cm.get_device_pool(0), stream.ptr

        def capture():
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
            for _ in range(20):
                target.data.memset_async(1, 256, stream)
            stream.end_capture()
    """,
}
RACE = """
        import gc, sys, threading, time

        sys.setswitchinterval(1e-5)
        end = time.monotonic() + 3
        frees = captures = 0

        def free_and_trim():
            global frees
            while time.monotonic() < end:
                pool.allocate(256, cm.SYNC).close(stream)
                pool.trim_to("1GiB")
                frees += 1

        thread = threading.Thread(target=free_and_trim)
        thread.start()
        while time.monotonic() < end:
            capture()
            captures += 1
        thread.join()
        stream.synchronize()
        pool.allocate(256, stream).close()  # A borrowed stream is fenced only while it is being named.
        del target
        gc.collect()
        for _ in range(50):
            time.sleep(0.01)  # The driver reports a graph's end from a thread of its own.
            pool.trim_to(0)
        print(captures, frees, pool.stats().used, pool.stats().reserved)
"""


@pytest.mark.parametrize("library", CAPTURES)
def test_frees_and_trims_beside_another_threads_captures(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")

    output, _ = finish(start_python(CAPTURES[library] + RACE), quiet=False)

    captures, frees, used, reserved = map(int, output.split())
    print(f"{captures} captures beside {frees} frees")
    assert captures > 10 and frees > 10
    assert (used, reserved) == (0, 0)


def cutting_in_before(call, work):
    """Start `work` on a thread just before that driver call, and give it every chance to finish first."""
    thread = threading.Thread(target=work)
    control.before(call, lambda: (thread.start(), thread.join(0.1)))
    return thread


@pytest.mark.simulated
def test_a_capture_that_begins_while_its_stream_is_being_identified_stays_valid():
    pool = cm.Arena(0)
    with foreign_stream() as stream:
        buffer, capture = pool.allocate(256), driver.Capture(stream, "relaxed")

        def begin():
            announcements.begin_capture(stream.handle, 0)
            capture.__enter__()

        thread = cutting_in_before("cuStreamGetId", begin)
        buffer.close(stream)
        thread.join()
        announcements.end_capture(stream.handle, 0)

        capture.__exit__(None)
        assert capture.executable
        capture.destroy()
        pool.allocate(256, stream).close()  # The earlier free gets its fence.


@pytest.mark.simulated
def test_a_graph_is_not_destroyed_under_a_call_that_found_its_stream_capturing():
    pool, stream = cm.Arena(0), cm.Stream(0)
    buffer, capture = pool.allocate(256), driver.Capture(stream, "relaxed")
    announcements.begin_capture(stream.handle, 0)
    capture.__enter__()

    def end():
        capture.__exit__(None)
        announcements.end_capture(stream.handle, 0)
        capture.destroy()

    thread = cutting_in_before("cuGraphRetainUserObject", end)
    buffer.record_stream(stream)
    thread.join()
    buffer.close()
    control.settle()
    pool.trim_to(0)

    assert pool.stats().reserved == 0


@contextlib.contextmanager
def announced_capture(handle):
    announcements.begin_capture(handle, 0)
    with driver.Capture(handle, "relaxed") as capture:
        yield
    announcements.end_capture(handle, 0)
    capture.destroy()


def reserved_after_naming(pool, handle):
    """A borrowed stream gets its missing fences when it is named outside a capture."""
    cm.Stream.from_handle(handle).synchronize()
    pool.trim_to(0)
    return pool.stats().reserved


@pytest.mark.gpu
def test_a_stream_first_seen_in_a_capture_is_fenced_after_each_capture():
    pool = cm.Arena(0)
    with foreign_stream() as stream:
        with announced_capture(stream.handle):
            unidentified = cm.Stream.from_handle(stream.handle)
        for _ in range(3):
            buffer = pool.allocate(256, cm.SYNC)
            with announced_capture(stream.handle):
                buffer.close(unidentified)

            assert reserved_after_naming(pool, stream.handle) == 0


@pytest.mark.simulated
def test_missing_fences_are_not_forgotten_when_a_capture_begins_among_them():
    pool = cm.Arena(0)
    with foreign_stream() as stream:
        buffers = [pool.allocate(256, cm.SYNC) for _ in range(2)]
        with announced_capture(stream.handle):
            for buffer in buffers:
                buffer.close(cm.Stream.from_handle(stream.handle))

        thread = cutting_in_before("cuEventCreate", lambda: announcements.begin_capture(stream.handle, 0))
        cm.Stream.from_handle(stream.handle)
        thread.join()
        announcements.end_capture(stream.handle, 0)

        assert reserved_after_naming(pool, stream.handle) == 0
