import ctypes
import os

import pytest

from tests.simdriver.calls import (
    CHUNK,
    DEVICE,
    FILE_DESCRIPTOR,
    HOST,
    HOST_NUMA,
    MANAGED,
    MIB,
    NO_ACCESS,
    NOWHERE,
    READ_WRITE,
    Location,
    cpu_can_write,
    grant,
    outcome,
    output_of,
    pool_properties,
    set_pool_attribute,
    unused,
)
from tests.support import driver

pytestmark = pytest.mark.gpu


def allocate(pool, size, stream):
    return driver.get("cuMemAllocFromPoolAsync", size, pool, stream)


def reserved(pool):
    return driver.pool_attribute(pool, "reserved_mem_current")


def access(pool):
    return driver.get("cuMemPoolGetAccess", pool, ctypes.byref(Location(DEVICE, 0)))


def test_blocks_are_512_bytes_apart_in_chunks_of_32_mebibytes(make, stream):
    pool = make.pool()
    first, second = (make.block(pool, 100, stream) for _ in range(2))
    assert second - first == 512
    assert (driver.pool_attribute(pool, "used_mem_current"), reserved(pool)) == (200, CHUNK)
    assert driver.owning_pool(second) == pool
    assert driver.owning_pool(make.memory()) == 0


def test_empty_and_impossible_sizes(make, stream):
    pool = make.pool()
    assert allocate(pool, 0, stream) == 0
    assert outcome("cuMemFreeAsync", 0, stream) == "SUCCESS"
    assert outcome("cuMemAllocFromPoolAsync", unused(), 1 << 50, pool, stream) == "OUT_OF_MEMORY"


def test_an_interior_pointer_is_neither_freed_nor_exported(make, stream):
    pool = make.pool(handle_types=FILE_DESCRIPTOR)
    ptr = make.block(pool, 4096, stream)
    assert outcome("cuMemFreeAsync", ptr + 512, stream) == "INVALID_VALUE"
    # Nor is any pointer, before its pool has been.
    assert outcome("cuMemPoolExportPointer", ctypes.create_string_buffer(64), ptr) == "INVALID_VALUE"
    os.close(driver.get("cuMemPoolExportToShareableHandle", pool, FILE_DESCRIPTOR, 0))
    assert outcome("cuMemPoolExportPointer", ctypes.create_string_buffer(64), ptr + 512) == "INVALID_VALUE"


def test_a_pending_free_serves_its_own_stream_only(make, stream):
    pool, other = make.pool(), make.stream()
    ptr = allocate(pool, MIB, stream)
    with make.gate(stream):
        driver.fill(ptr, MIB, 1, stream)
        driver.call("cuMemFreeAsync", ptr, stream)
        assert driver.pool_attribute(pool, "used_mem_current") == 0
        assert make.block(pool, MIB, other) != ptr
        assert make.block(pool, MIB, stream) == ptr


def test_a_finished_free_serves_any_stream(make, stream):
    pool = make.pool()
    ptr = allocate(pool, CHUNK, stream)
    driver.call("cuMemFreeAsync", ptr, stream)
    driver.synchronize(stream)
    make.block(pool, CHUNK, make.stream())
    assert reserved(pool) == CHUNK


def test_a_full_pool_makes_a_stream_wait_for_anothers_free(make, stream):
    if driver.version() < 12020:
        pytest.skip("needs a 12.2 driver")
    pool, other = make.pool(max_size=CHUNK), make.stream()
    ptr = allocate(pool, CHUNK, stream)
    with make.gate(stream):
        driver.fill(ptr, 16, 1, stream)
        driver.call("cuMemFreeAsync", ptr, stream)
        reused = make.block(pool, CHUNK, other)
        driver.fill(reused, 16, 2, other)
    driver.synchronize(stream)
    assert driver.read(reused, 16, other) == b"\2" * 16


def test_holes_are_remapped_to_serve_a_large_request(make, stream):
    pool = make.pool()
    first = allocate(pool, CHUNK, stream)
    make.block(pool, CHUNK, stream)
    third = allocate(pool, CHUNK, stream)
    for ptr in (first, third):
        driver.call("cuMemFreeAsync", ptr, stream)
    driver.synchronize(stream)
    make.block(pool, 2 * CHUNK, stream)
    assert reserved(pool) == 3 * CHUNK


def test_the_limit_is_rounded_up_to_a_chunk(make, stream):
    if driver.version() < 12020:
        pytest.skip("needs a 12.2 driver")
    pool = make.pool(max_size=MIB)
    assert outcome("cuMemAllocFromPoolAsync", unused(), CHUNK + MIB, pool, stream) == "OUT_OF_MEMORY"
    assert make.block(pool, CHUNK, stream)


@pytest.mark.parametrize(("threshold", "kept"), [(0, 0), (CHUNK, CHUNK), (2**64 - 1, 2 * CHUNK)])
def test_synchronizing_releases_what_is_above_the_threshold(make, stream, threshold, kept):
    pool = make.pool(threshold=threshold)
    for ptr in [allocate(pool, CHUNK, stream) for _ in range(2)]:
        driver.call("cuMemFreeAsync", ptr, stream)
    driver.synchronize(stream)
    assert reserved(pool) == kept


def test_trimming_keeps_what_is_asked_for_and_what_is_pending(make, stream):
    pool = make.pool()
    ptr = allocate(pool, 8192, stream)
    with make.gate(stream):
        driver.call("cuMemFreeAsync", ptr, stream)
        driver.call("cuMemPoolTrimTo", pool, 0)
        assert reserved(pool) == CHUNK
    driver.synchronize(stream)
    driver.call("cuMemPoolTrimTo", pool, 10240)
    assert reserved(pool) == CHUNK
    driver.call("cuMemPoolTrimTo", pool, 0)
    assert reserved(pool) == 0


def test_high_marks_are_reset_to_the_current_value(make, stream):
    pool = make.pool()
    make.block(pool, 1000, stream)
    driver.call("cuMemFreeAsync", allocate(pool, 3000, stream), stream)
    driver.synchronize(stream)
    assert driver.pool_attribute(pool, "used_mem_high") == 4000
    assert set_pool_attribute(pool, "used_mem_high", 1) == "INVALID_VALUE"
    assert set_pool_attribute(pool, "used_mem_current", 0) == "INVALID_VALUE"
    assert set_pool_attribute(pool, "used_mem_high", 0) == "SUCCESS"
    assert driver.pool_attribute(pool, "used_mem_high") == 1000


@pytest.mark.parametrize("name", [name for name in driver.POOL_ATTRIBUTES if name.startswith("reuse")])
def test_reuse_policies_start_on_and_are_32_bits_wide(make, name):
    pool, value = make.pool(), (ctypes.c_int * 2)(7, 7)
    driver.call("cuMemPoolGetAttribute", pool, driver.POOL_ATTRIBUTES[name], value)
    assert list(value) == [1, 7]
    assert set_pool_attribute(pool, name, 0) == "SUCCESS"
    assert driver.pool_attribute(pool, name) == 0


def test_the_default_pool_keeps_nothing_and_cannot_be_destroyed(make):
    default = driver.get("cuDeviceGetDefaultMemPool", 0)
    # In this process another library may have raised the threshold.
    fresh = """
        with driver.context(0):
            print(driver.pool_attribute(driver.get("cuDeviceGetDefaultMemPool", 0), "release_threshold"))
    """
    assert output_of(fresh) == ["0"]
    assert outcome("cuMemPoolDestroy", default) == "INVALID_VALUE"


def test_a_destroyed_pool_stops_being_current(make, stream):
    pool = driver.get("cuMemPoolCreate", pool_properties())
    driver.call("cuDeviceSetMemPool", 0, pool)
    ptr = driver.get("cuMemAllocAsync", 512, stream)
    owner = driver.owning_pool(ptr)
    driver.call("cuMemFreeAsync", ptr, stream)
    driver.call("cuMemPoolDestroy", pool)
    assert owner == pool
    assert driver.get("cuDeviceGetMemPool", 0) == driver.get("cuDeviceGetDefaultMemPool", 0)


@pytest.mark.parametrize(("where", "since"), [(HOST_NUMA, 12020), (HOST, 13000)])
def test_host_pools_start_with_no_device_access(make, stream, where, since):
    if driver.version() < since:
        pytest.skip("needs a newer driver")
    pool = make.pool(where)
    assert access(pool) == NO_ACCESS
    driver.call("cuMemPoolSetAccess", pool, grant(), 1)
    assert access(pool) == READ_WRITE
    ptr = make.block(pool, 512, stream)
    driver.fill(ptr, 512, 1, stream)
    driver.synchronize(stream)
    assert cpu_can_write(ptr)
    assert ctypes.string_at(ptr, 512) == b"\1" * 512


def test_a_device_cannot_lose_access_to_its_own_pool(make):
    pool = make.pool()
    assert outcome("cuMemPoolSetAccess", pool, grant(flags=NO_ACCESS), 1) != "SUCCESS"
    assert access(pool) == READ_WRITE


def test_a_managed_pool_is_shared_with_the_cpu(make, stream):
    if driver.version() < 13000:
        pytest.skip("needs a 13.0 driver")
    ptr = make.block(make.pool(NOWHERE, allocation_type=MANAGED), 512, stream)
    driver.fill(ptr, 512, 1, stream)
    driver.synchronize(stream)
    assert cpu_can_write(ptr)
    assert ctypes.string_at(ptr, 512) == b"\1" * 512


@pytest.mark.parametrize(
    "options",
    [
        {"where": HOST, "handle_types": FILE_DESCRIPTOR},
        {"where": NOWHERE, "allocation_type": MANAGED, "handle_types": FILE_DESCRIPTOR},
        {"where": NOWHERE, "allocation_type": MANAGED, "max_size": CHUNK},
        {"where": NOWHERE},
        {"where": HOST_NUMA, "index": 1000},
        {"index": 1000},
    ],
    ids=str,
)
def test_impossible_pools_are_refused(make, options):
    assert outcome("cuMemPoolCreate", unused(), pool_properties(**options)) != "SUCCESS"


def test_only_a_shareable_pool_is_exported(make):
    assert (
        outcome("cuMemPoolExportToShareableHandle", unused(), make.pool(), FILE_DESCRIPTOR, 0)
        == "INVALID_VALUE"
    )


def test_two_processes_share_a_block(make, stream):
    pool = make.pool(handle_types=FILE_DESCRIPTOR)
    make.block(pool, 512, stream)
    ptr, ticket = make.block(pool, 4096, stream), ctypes.create_string_buffer(64)
    driver.fill(ptr, 4096, 1, stream)
    driver.synchronize(stream)
    descriptor = driver.get("cuMemPoolExportToShareableHandle", pool, FILE_DESCRIPTOR, 0)
    make.later(os.close, descriptor)
    driver.call("cuMemPoolExportPointer", ticket, ptr)
    importer = f"""
        with driver.context(0):
            pool = driver.get("cuMemPoolImportFromShareableHandle", {descriptor}, FILE_DESCRIPTOR, 0)
            os.close({descriptor})
            ptr = driver.get("cuMemPoolImportPointer", pool, {ticket.raw!r})
            print(driver.read(ptr, 2, driver.LEGACY).hex())
            print(outcome("cuMemAllocFromPoolAsync", unused(), 512, pool, driver.LEGACY) == "SUCCESS")
            driver.fill(ptr, 2, 2, driver.LEGACY)
            driver.call("cuMemFreeAsync", ptr, driver.LEGACY)
            driver.synchronize(driver.LEGACY)
    """
    assert output_of(importer, pass_fds=[descriptor]) == ["0101", "False"]
    assert driver.read(ptr, 4, stream) == b"\2\2\1\1"
