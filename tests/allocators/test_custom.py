"""Allocators made of Python functions."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import pytest

import cymempool as cm
from tests.support import driver

gpu = pytest.mark.gpu


class Source:
    """Hands out the memory of another allocator, and notes its calls."""

    def __init__(self, name="host", skew=0):
        self.inner, self.skew = cm.create_allocator(name), skew
        self.live, self.streams = {}, []

    def allocate(self, size, stream=cm.SYNC):
        ptr = self.inner.allocate_raw(size + self.skew, stream) + self.skew
        self.live[ptr] = size
        self.streams.append(stream)
        return ptr

    def deallocate(self, ptr, size, stream=cm.SYNC):
        assert self.live.pop(ptr) == size
        self.streams.append(stream)
        self.inner.deallocate_raw(ptr - self.skew, stream)

    def allocator(self, **options):
        return cm.CustomAllocator(
            self.allocate, self.deallocate, memory_type=self.inner.memory_type, **options
        )


def on_host(allocate, deallocate=lambda ptr, size: None, **options):
    return cm.CustomAllocator(allocate, deallocate, memory_type="host", **options)


def test_each_allocation_is_one_call_and_one_free():
    source = Source()
    allocator = source.allocator()

    with allocator.allocate(1000) as buffer, allocator.allocate(0):
        assert source.live == {buffer.ptr: 1000}
        assert allocator.stats() == cm.Stats(1000, 1000, 1000, 1000, 1, 1, None)

    assert (source.live, allocator.stats().reserved, allocator.device) == ({}, 0, cm.HOST)


@pytest.mark.parametrize("alignment", [1, 256, 4096])
def test_weaker_guarantee_is_made_up_by_padding(alignment):
    source = Source(skew=16)
    with source.allocator(alignment=16).allocate(100, alignment=alignment) as buffer:
        ((ptr, size),) = source.live.items()
        assert buffer.ptr % alignment == 0
        assert ptr <= buffer.ptr <= ptr + size - 100

    assert source.live == {}


def test_misaligned_address_is_refused_and_given_back():
    source = Source(skew=16)

    with pytest.raises(ValueError, match="not aligned to 256 bytes"):
        source.allocator().allocate(100)

    assert source.live == {}


def refuse(error):
    raise error


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda: 0, cm.OutOfMemoryError, "cannot allocate 100 B"),
        (lambda: refuse(MemoryError()), cm.OutOfMemoryError, "cannot allocate 100 B"),
        (lambda: None, TypeError, "allocate returns must be an integer, not NoneType"),
        (lambda: -256, ValueError, "not an address"),
        (lambda: 2**64, ValueError, "not an address"),
        (lambda: refuse(KeyError("mine")), KeyError, "mine"),
        (lambda: refuse(KeyboardInterrupt("mine")), KeyboardInterrupt, "mine"),
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda allocator: allocator, lambda allocator: cm.Arena(upstream=allocator)]
)
def test_failure_is_clear_and_the_next_call_works(answer, error, message, wrap):
    source, broken = Source(), [True]
    custom = on_host(lambda size: answer() if broken else source.allocate(size), source.deallocate)
    custom.wait_timeout = 0
    allocator = wrap(custom)

    with pytest.raises(error, match=message):
        allocator.allocate(100)

    assert allocator.stats() == cm.Stats(0, 0, 0, 0, 0, 0, None)
    broken.clear()
    assert allocator.allocate(100).ptr


def test_address_that_is_still_in_use_is_refused():
    freed = []
    allocator = on_host(lambda size: 1 << 20, lambda ptr, size: freed.append(ptr))

    with allocator.allocate(1), pytest.raises(ValueError, match="still in use"):
        allocator.allocate(1)

    assert freed == [1 << 20]


def test_memory_error_is_retried_after_a_collection():
    source = Source()
    allocator = on_host(lambda size: 0 if source.live else source.allocate(size), source.deallocate)
    cycle = [allocator.allocate(1)]
    cycle.append(cycle)
    del cycle

    assert allocator.allocate(2).size == 2


def test_each_thread_gets_its_own_exception():
    together, seen = threading.Barrier(4), {}

    def allocate(size):
        together.wait(20)
        raise KeyError(size)

    def ask(size):
        for _ in range(20):
            with pytest.raises(KeyError) as raised:
                allocator.allocate(size)
            seen.setdefault(size, []).extend(raised.value.args)

    allocator = on_host(allocate)
    threads = [threading.Thread(target=ask, args=(size,)) for size in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert seen == {size: [size] * 20 for size in range(1, 5)}


def test_failing_deallocate_is_reported_once_and_not_raised(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    monkeypatch.setattr(sys, "excepthook", lambda *details: None)
    allocator = on_host(lambda size: 1 << 20, lambda ptr, size: refuse(KeyError()))

    allocator.allocate(1).close()
    allocator.trim_to(0)

    assert (reports, allocator.stats().live_count) == ([KeyError], 0)


def test_adopting_what_the_functions_gave_directly():
    source = Source()
    allocator = source.allocator()
    ptr = source.allocate(100)

    with allocator.adopt(ptr, 100):
        assert allocator.stats().used == 100
        with pytest.raises(ValueError):
            allocator.adopt(ptr, 100)

    assert (source.live, allocator.stats().reserved) == ({}, 0)


def test_collector_never_clears_functions_that_a_buffer_needs():
    freed = []

    def make():
        def deallocate(ptr, size):
            freed.append(ptr)

        deallocate.buffer = on_host(lambda size: 1 << 20, deallocate).allocate(1)
        return weakref.ref(deallocate)

    function = make()
    gc.collect()

    function().buffer.close()
    assert freed == [1 << 20]
    gc.collect()
    assert function() is None


@pytest.mark.parametrize("memory_type", ["host", pytest.param("cuda", marks=gpu)])
def test_no_function_runs_once_the_interpreter_is_exiting(memory_type):
    script = f"""
import os, cymempool as cm
addresses = iter(range(256, 1 << 20, 256))
def deallocate(ptr, size, write=os.write):
    write(1, b"freed ")
allocator = cm.CustomAllocator(lambda size: next(addresses), deallocate, memory_type={memory_type!r})
allocator.allocate(1, cm.SYNC).close()
os.last_buffer = allocator.allocate(1, cm.SYNC)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.returncode, result.stdout, result.stderr) == (0, "freed ", "")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"allocate": 1}, TypeError, "allocate must be callable"),
        ({"deallocate": None}, TypeError, "deallocate must be callable"),
        ({"alignment": 24}, ValueError, "power of two"),
        ({"memory_type": "gpu"}, ValueError, "one of host"),
        ({"memory_type": "cuda", "device": cm.HOST}, ValueError, "needs a device"),
        pytest.param({"device": 0}, ValueError, "must be HOST", marks=gpu),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cm.CustomAllocator(**{"allocate": id, "deallocate": id, "memory_type": "host"} | options)


@gpu
@pytest.mark.parametrize(
    ("name", "stream_ordered", "recorded"),
    [
        ("cuda-pool", False, False),
        ("cuda-pool", False, True),
        ("cuda-pool", True, True),
        ("host", True, False),
    ],
)
def test_memory_that_queued_work_uses_is_not_given_back(name, stream_ordered, recorded):
    source, stream, other = Source(name), cm.Stream(0), cm.Stream(0)
    allocator = source.allocator(stream_ordered=stream_ordered)
    buffer = allocator.allocate(256, stream)
    if recorded:
        buffer.record_stream(other)

    with driver.Gate(other if recorded else stream):
        buffer.close()
        allocator.trim_to(0)
        assert len(source.live) == 1
    other.synchronize()
    stream.synchronize()
    allocator.trim_to(0)

    assert source.live == {}


@gpu
def test_stream_ordered_functions_get_the_stream_at_once():
    source, stream = Source("cuda-pool"), cm.Stream(0)

    with driver.Gate(stream):
        source.allocator(stream_ordered=True).allocate(256, stream).close()

        assert (source.streams, source.live) == ([stream, stream], {})


@gpu
def test_stream_ordered_allocation_for_no_stream_is_waited_for():
    source, gates = Source("cuda-pool"), []

    def allocate(size, stream):
        gates.append(driver.Gate(stream).open_after(0.1))
        return source.allocate(size, stream)

    buffer = cm.CustomAllocator(allocate, source.deallocate, stream_ordered=True).allocate(256, cm.SYNC)

    assert gates[0].is_open
    assert buffer.ptr


@gpu
def test_functions_run_in_the_devices_context_on_any_thread():
    device, source, contexts = cm.device_count() - 1, Source(), []

    def noting(function):
        return lambda *arguments: contexts.append(driver.current_context()) or function(*arguments)

    def use():
        allocator.allocate(1, cm.SYNC).close()
        contexts.append(driver.current_context())

    allocator = cm.CustomAllocator(noting(source.allocate), noting(source.deallocate), device=device)
    thread = threading.Thread(target=use)
    thread.start()
    thread.join()

    assert contexts == [driver.primary_context(device)] * 2 + [0]


@gpu
@pytest.mark.parametrize("stream_ordered", [False, True])
def test_memory_of_a_capture_stays_while_its_graph_lives(stream_ordered):
    source, stream = Source("cuda-pool"), cm.Stream(0)
    allocator = source.allocator(stream_ordered=stream_ordered)
    with driver.Capture(stream) as capture, allocator.allocate(256, stream) as buffer:
        ptr = buffer.ptr
        driver.fill(ptr, 256, 1, stream)

    allocator.trim_to(0)
    capture.launch()

    assert driver.read(ptr, 256, stream) == b"\1" * 256
    assert list(source.live) == [ptr]
    capture.destroy()


def test_it_can_allocate_from_itself_while_freeing():
    source = Source()

    def deallocate(ptr, size):
        source.deallocate(ptr, size)
        if size == 2:
            ctypes.memset((inner := allocator.allocate(1)).ptr, 0, inner.size)

    allocator = on_host(source.allocate, deallocate)
    allocator.allocate(2).close()

    assert (source.live, allocator.stats().total_count) == ({}, 2)
