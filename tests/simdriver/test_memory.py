import ctypes
import struct

import pytest

from tests.simdriver.calls import MIB, cpu_can_write, outcome, pointer_attribute, unused
from tests.support import driver

pytestmark = pytest.mark.gpu

CONTEXT, MEMORY_TYPE, IS_MANAGED = 1, 2, 8
ON_HOST, ON_DEVICE = 1, 2


def test_device_memory_is_counted_and_out_of_the_cpus_reach(make):
    before = driver.free_memory()
    ptr = make.memory(64 * MIB)
    assert before - driver.free_memory() >= 64 * MIB
    assert not cpu_can_write(ptr)


def test_impossible_sizes_are_refused(make):
    assert outcome("cuMemAlloc", unused(), 0) == "INVALID_VALUE"
    assert outcome("cuMemAlloc", unused(), 1 << 50) == "OUT_OF_MEMORY"


def test_small_allocations_are_aligned_to_512_bytes_and_no_more(make):
    offsets = {make.memory(100) % 1024 for _ in range(32)}
    assert offsets == {0, 512}


def test_only_the_start_of_an_allocation_can_be_freed(make):
    assert outcome("cuMemFree", make.memory() + 512) == "INVALID_VALUE"
    assert outcome("cuMemFree", 0) == "SUCCESS"


@pytest.mark.parametrize(
    ("allocate", "free"), [("cuMemAlloc", "cuMemFree"), ("cuMemAllocHost", "cuMemFreeHost")]
)
def test_a_plain_free_waits_for_the_device(make, stream, allocate, free):
    ptr = driver.get(allocate, 4 * MIB)
    gate = make.gate(stream).open_after(0.05)
    driver.call(free, ptr)
    assert gate.is_open
    assert not driver.is_mapped(ptr)


def test_each_kind_of_memory_describes_itself(make, stream):
    managed = driver.get("cuMemAllocManaged", 4096, 1)
    make.later(driver.call, "cuMemFree", managed)
    primary = driver.primary_context(0)
    expected = {
        make.memory(): (primary, ON_DEVICE, 0),
        managed: (primary, ON_DEVICE, 1),
        make.pinned().ptr: (primary, ON_HOST, 0),
        make.block(make.pool(), 4096, stream): (0, ON_DEVICE, 0),
        make.mapping(make.addresses(2 * MIB)): (0, ON_DEVICE, 0),
    }
    assert [describe(ptr + 100) for ptr in expected] == list(expected.values())


def test_foreign_memory_is_described_only_by_the_plural_call(make):
    foreign = ctypes.create_string_buffer(16)
    assert describe(ctypes.addressof(foreign)) == (0, 0, 0)
    assert outcome("cuPointerGetAttribute", unused(), MEMORY_TYPE, foreign) == "INVALID_VALUE"


def describe(ptr):
    values = [ctypes.c_uint64() for _ in range(3)]
    attributes = (ctypes.c_int * 3)(CONTEXT, MEMORY_TYPE, IS_MANAGED)
    driver.call(
        "cuPointerGetAttributes", 3, attributes, (ctypes.c_void_p * 3)(*map(ctypes.addressof, values)), ptr
    )
    return tuple(value.value for value in values)


def test_managed_memory_is_shared_with_the_cpu(make, stream):
    ptr = driver.get("cuMemAllocManaged", 4096, 1)
    make.later(driver.call, "cuMemFree", ptr)
    driver.fill(ptr, 16, 3, stream)
    driver.synchronize(stream)
    assert pointer_attribute(ptr, IS_MANAGED)
    assert ctypes.string_at(ptr, 16) == b"\3" * 16


def test_fills_of_each_width(make, stream):
    ptr = make.memory()
    driver.call("cuMemsetD16Async", ptr, 0x0102, 3, stream)
    driver.call("cuMemsetD32Async", ptr + 8, 0x03040506, 2, stream)
    assert driver.read(ptr, 20, stream) == struct.pack("=4H3I", *[0x0102] * 3, 0, *[0x03040506] * 2, 0)
    assert outcome("cuMemsetD32Async", ptr + 1, 0, 1, stream) == "INVALID_VALUE"


def test_a_pitched_fill_leaves_the_gaps(make, stream):
    ptr = make.memory()
    driver.call("cuMemsetD2D32Async", ptr + 4, 8, 7, 1, 3, stream)
    assert struct.unpack("=8I", driver.read(ptr, 32, stream)) == (0, 7, 0, 7, 0, 7, 0, 0)


def test_work_past_the_end_of_an_allocation_is_refused(make, stream):
    ptr, pinned = make.memory(4096), make.pinned(8192)
    assert outcome("cuMemcpyAsync", pinned.ptr, ptr, 8192, stream) == "INVALID_VALUE"


def test_a_small_copy_from_pageable_memory_takes_the_bytes_at_once(make, stream):
    ptr, source = make.memory(), ctypes.create_string_buffer(b"early")
    with make.gate(stream) as gate:
        driver.copy(ptr, ctypes.addressof(source), 5, stream)
        source.value = b"later"
        assert not gate.is_open
    assert driver.read(ptr, 5, stream) == b"early"


def test_a_large_copy_from_pageable_memory_waits_for_its_stream(make, stream):
    ptr, source = make.memory(32 * MIB), ctypes.create_string_buffer(32 * MIB)
    gate = make.gate(stream).open_after(0.1)
    driver.copy(ptr, ctypes.addressof(source), 32 * MIB, stream)
    assert gate.is_open


def test_a_copy_to_pageable_memory_is_done_when_it_returns(make, stream):
    ptr, target = make.memory(byte=9), ctypes.create_string_buffer(4)
    make.gate(stream).open_after(0.05)
    driver.copy(ctypes.addressof(target), ptr, 4, stream)
    assert target.raw == b"\11" * 4


def test_a_copy_from_pinned_memory_takes_the_bytes_in_stream_order(make, stream):
    ptr, pinned = make.memory(), make.pinned()
    with make.gate(stream):
        driver.copy(ptr, pinned.ptr, 5, stream)
        pinned.view[:5] = b"later"
    assert driver.read(ptr, 5, stream) == b"later"
