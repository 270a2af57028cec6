"""When an arena's pages and addresses go back."""

import os
import re
from pathlib import Path

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import GiB, MiB, fill
from tests.support.processes import run_python


def address_space():
    return int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.gpu
def test_the_pages_go_with_the_last_holder():
    buffer = cm.Arena(0).allocate(MiB)
    ptr = buffer.ptr
    assert driver.is_mapped(ptr)

    del buffer
    assert not driver.is_mapped(ptr)


@pytest.mark.parametrize("recorded", [False, True])
def test_dropping_a_busy_arena_neither_waits_nor_unmaps(any_stream, recorded):
    buffer = cm.Arena(0).allocate(MiB, cm.Stream(0) if recorded else any_stream)
    ptr = buffer.ptr
    with driver.Gate(any_stream).open_after(20) as gate:
        fill(buffer, 1, any_stream)
        if recorded:
            buffer.record_stream(any_stream)
        del buffer
        assert not gate.is_open and driver.is_mapped(ptr)
    driver.synchronize(any_stream)

    cm.create_allocator("host").allocate(1)  # any allocation that misses a cache
    assert not driver.is_mapped(ptr)


def test_a_raw_allocation_that_is_never_freed_stays_valid():
    run_python(
        """
        import ctypes
        arena = cm.Arena(cm.HOST)
        ptr = arena.allocate_raw(100)
        ctypes.memset(ptr, 1, 100)
        del arena
        assert ctypes.string_at(ptr, 100) == bytes([1]) * 100
        """
    )


@pytest.mark.parametrize("device", [cm.HOST, pytest.param(0, marks=pytest.mark.gpu)])
def test_a_thousand_arenas_in_turn_leave_no_addresses_behind(device):
    cm.Arena(device).allocate(MiB)
    before = address_space()
    for _ in range(1000):
        cm.Arena(device).allocate(MiB)

    assert address_space() - before < GiB


@pytest.mark.skipif("san.so" in os.environ.get("LD_PRELOAD", ""), reason="a sanitizer needs the addresses")
@pytest.mark.parametrize("device", [cm.HOST, pytest.param(0, marks=pytest.mark.gpu)])
def test_under_an_address_limit_it_works_or_names_address_space(device):
    output = run_python(
        f"""
        import re, resource
        arena = cm.Arena({device})
        used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
        held = arena.allocate(10), arena.allocate(64 << 20)
        try:
            arena.allocate(2 << 30)
        except cm.OutOfMemoryError as error:
            print(error)
        assert arena.allocate(1 << 20).ptr
        """
    )
    assert "no address space left" in output
