"""What every allocator does, whatever is behind it."""

import dataclasses
import pickle
import weakref

import numpy as np
import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import GiB, MiB, contents, fill, on_new_thread


def test_a_buffer_describes_itself(allocator):
    with allocator.allocate(np.int32(1000)) as buffer:
        assert buffer.ptr and buffer.ptr % 256 == 0
        assert (buffer.size, buffer.device, buffer.allocator) == (1000, allocator.device, allocator)
        assert buffer.stream == cm.Stream.default(allocator.device)
        assert not buffer.closed

    buffer.close()
    assert (buffer.closed, buffer.ptr, allocator.stats().live_count) == (True, 0, 0)
    with pytest.raises(ValueError, match="closed"):
        buffer.record_stream(buffer.stream)


def test_memory_holds_its_data(device_allocator, any_stream):
    buffers = [device_allocator.allocate(size, any_stream) for size in (1, 255, 4097, 3 * MiB, 20 * MiB + 1)]
    for byte, buffer in enumerate(buffers):
        fill(buffer, byte)

    assert [contents(buffer) for buffer in buffers] == [{0}, {1}, {2}, {3}, {4}]


def test_statistics_count_requested_bytes(allocator):
    first, second = allocator.allocate(1000), allocator.allocate(24, alignment=4096)
    first.close()
    stats = allocator.stats()
    assert (stats.used, stats.peak_used, stats.live_count, stats.total_count) == (24, 1024, 1, 2)
    assert stats.used <= stats.reserved <= stats.peak_reserved
    assert stats.limit is None

    allocator.reset_peaks()
    assert allocator.stats().peak_used == second.size


def test_stats_are_frozen_values():
    stats = cm.Stats(1, 2, 3, 4, 5, 6, None)
    with pytest.raises((AttributeError, dataclasses.FrozenInstanceError)):
        stats.used = 0

    assert pickle.loads(pickle.dumps(stats)) == stats != cm.Stats(1, 2, 3, 4, 5, 6, 7)
    assert repr(stats).startswith("Stats(used=1, peak_used=2, ")


def test_an_empty_allocation_has_address_zero_and_counts_for_nothing(allocator):
    buffer = allocator.allocate(0)
    buffer.record_stream(buffer.stream)
    allocator.deallocate_raw(allocator.allocate_raw(0))

    assert (buffer.ptr, buffer.size, buffer.device) == (0, 0, allocator.device)
    assert allocator.stats().total_count == 0


@pytest.mark.parametrize("alignment", [1, 256, 512, 65536, 4 * MiB])
def test_any_alignment_is_met_by_buffers_and_raw_pointers(allocator, alignment):
    buffers = [allocator.allocate(300, alignment=alignment) for _ in range(3)]
    pointers = [allocator.allocate_raw(300, alignment=alignment) for _ in range(3)]

    addresses = sorted([buffer.ptr for buffer in buffers] + pointers)
    assert [address % alignment for address in addresses] == [0] * 6
    assert min(np.diff(addresses)) >= 300
    for ptr in pointers:
        allocator.deallocate_raw(ptr)
    assert allocator.stats().used == 900


def test_alignment_costs_only_the_difference_from_what_is_guaranteed():
    host = cm.create_allocator("host")
    with host.allocate(1000, alignment=4096):
        assert host.stats().reserved == 1000 + 4096 - 256
    with host.allocate(1000, alignment=256):
        assert host.stats().reserved == 1000


@pytest.mark.gpu
def test_the_driver_gets_its_own_pointer_back_from_an_aligned_one():
    pool = cm.MemPool(0)
    spacer = pool.allocate(512)
    ptr = pool.allocate_raw(1000, alignment=GiB // 64)
    assert driver.pool_attribute(pool.handle, "used_mem_current") == spacer.size + 1000 + GiB // 64 - 256

    pool.deallocate_raw(ptr)
    driver.synchronize(driver.LEGACY)
    assert driver.pool_attribute(pool.handle, "used_mem_current") == spacer.size


BAD_REQUESTS = [
    (-1, 256, ValueError, "negative"),
    (-(2**70), 256, ValueError, "negative"),
    (1.5, 256, TypeError, "size must be an integer, not float"),
    ("1MiB", 256, TypeError, "size must be an integer, not str"),
    (None, 256, TypeError, "size"),
    (2**46, 256, cm.OutOfMemoryError, "64.0 TiB"),
    (2**63 - 1, 4096, cm.OutOfMemoryError, "more than"),
    (2**64 + 256, 256, cm.OutOfMemoryError, "more than"),
    (8, 0, ValueError, "power of two"),
    (8, 42, ValueError, "power of two"),
    (8, -256, ValueError, "power of two"),
    (8, 2 * GiB, ValueError, "power of two"),
    (8, 2**64 + 256, ValueError, "power of two"),
    (8, 256.0, TypeError, "alignment"),
]


def test_bad_requests_raise_and_change_nothing(allocator):
    held = allocator.allocate(100)
    before = allocator.stats()
    for size, alignment, error, message in BAD_REQUESTS:
        for allocate in (allocator.allocate, allocator.allocate_raw):
            with pytest.raises(error, match=message):
                allocate(size, alignment=alignment)

    assert allocator.stats() == before
    assert allocator.allocate(100).ptr != held.ptr


def test_a_closed_allocator_refuses_but_its_buffers_stay_valid(allocator):
    buffer, ptr = allocator.allocate(100), allocator.allocate_raw(100)
    allocator.allocate(100).close()  # so that one is at hand
    allocator.close()
    for size in (0, 100):
        with pytest.raises(ValueError, match="closed") as caught:
            allocator.allocate(size)
        assert isinstance(caught.value, cm.Error)

    assert allocator.stats().used == 200
    buffer.close()
    allocator.deallocate_raw(ptr)
    assert allocator.stats().used == 0


def test_only_live_raw_pointers_can_be_freed(allocator):
    buffer, ptr, freed = allocator.allocate(512), allocator.allocate_raw(512), allocator.allocate_raw(512)
    allocator.deallocate_raw(freed)
    for wrong in (freed, ptr + 256, buffer.ptr, 12345):
        with pytest.raises(ValueError, match=f"{wrong:#x} is not a live raw allocation"):
            allocator.deallocate_raw(wrong)
        with pytest.raises(ValueError, match="not a live raw allocation"):
            allocator.record_stream_raw(wrong, buffer.stream)
        with pytest.raises(ValueError, match="not a live raw allocation"):
            allocator.adopt(wrong, 512)
    with pytest.raises(ValueError, match="not an address"):
        allocator.deallocate_raw(-1)

    assert allocator.stats().live_count == 2
    allocator.deallocate_raw(ptr)


def test_adopt_turns_a_raw_pointer_into_a_buffer(allocator):
    stream = cm.Stream(allocator.device)
    ptr = allocator.allocate_raw(700, stream, alignment=4096)
    with pytest.raises(ValueError, match="700 bytes, not 701"):
        allocator.adopt(ptr, 701)

    with allocator.adopt(ptr, 700) as buffer:
        assert (buffer.ptr, buffer.size, buffer.stream, allocator.stats().used) == (ptr, 700, stream, 700)
        with pytest.raises(ValueError, match="belongs to a Buffer"):
            allocator.deallocate_raw(ptr)
    assert allocator.stats().used == 0


def test_device_memory_refuses_a_stream_of_the_host(device_allocator):
    buffer, ptr = device_allocator.allocate(8), device_allocator.allocate_raw(8)
    host = cm.Stream(cm.HOST)
    for call in (
        lambda: device_allocator.allocate(8, host),
        lambda: buffer.close(host),
        lambda: device_allocator.deallocate_raw(ptr, host),
    ):
        with pytest.raises(cm.DeviceMismatchError, match=r"the host.*device 0"):
            call()

    assert device_allocator.stats().live_count == 2
    device_allocator.deallocate_raw(ptr)


@pytest.mark.multi_gpu
def test_device_memory_refuses_a_stream_of_another_device(device_allocator):
    with pytest.raises(cm.DeviceMismatchError, match=r"device 1.*device 0") as caught:
        device_allocator.allocate(8, cm.Stream(1))

    assert (caught.value.expected, caught.value.actual) == (0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [cm.Arena, cm.MemPool])
def test_a_buffer_keeps_its_allocator_and_stream_alive(make):
    pool = make(0)
    reference = weakref.ref(pool)
    buffer = pool.allocate(100, cm.Stream(0))
    del pool
    fill(buffer, 3)
    assert contents(buffer) == {3}

    del buffer
    assert reference() is None


def test_the_last_reference_can_go_on_a_thread_with_no_context(device_allocator, any_stream):
    held = [device_allocator.allocate(MiB, any_stream)]

    def drop():
        held.clear()
        return driver.current_context()

    assert on_new_thread(drop) == 0
    assert device_allocator.stats().used == 0


def test_an_allocator_is_set_up_once_and_the_base_class_not_at_all():
    with pytest.raises(TypeError, match="already initialised"):
        cm.Arena(cm.HOST).__init__(cm.HOST)
    for kind in (cm.Allocator, cm.Buffer, cm.Event):
        with pytest.raises(TypeError, match=kind.__name__):
            kind()
