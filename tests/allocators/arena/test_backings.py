"""What an arena's memory can be: device, pinned or host pages, or slabs."""

import ctypes

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, contents, fill, holds_data, pinned_arena, reserved_after_trim


def page_is_rdma_capable(ptr):
    properties = (ctypes.c_ubyte * 32)()
    handle = driver.get("cuMemRetainAllocationHandle", ptr)
    driver.call("cuMemGetAllocationPropertiesFromHandle", properties, handle)
    driver.call("cuMemRelease", handle)
    return bool(properties[25])


def device_can_write(device, ptr):
    location = (ctypes.c_int * 2)(1, device)
    return driver.get("cuMemGetAccess", location, ptr) == 3


@pytest.mark.gpu
def test_pinned_memory_is_reached_by_the_cpu_and_by_copies_that_do_not_wait():
    arena, stream = pinned_arena(limit="64MiB"), cm.Stream(0)
    pinned, on_device = arena.allocate(5 * MiB, stream), cm.Arena(0).allocate(5 * MiB, stream)
    with driver.Gate(stream).open_after(20) as gate:
        driver.copy(on_device.ptr, pinned.ptr, pinned.size, stream)
        assert not gate.is_open
        ctypes.memset(pinned.ptr, 4, pinned.size)

    assert contents(on_device) == {4}
    assert (arena.memory_type, arena.device) == ("cuda-pinned", cm.HOST)
    assert arena.is_accessible_from(0) and arena.is_accessible_from(cm.HOST)


@pytest.mark.gpu
def test_pinned_memory_is_not_on_a_device():
    with pytest.raises(ValueError, match=r"Arena\(HOST, pinned=True\)"):
        cm.Arena(0, pinned=True)


@pytest.mark.gpu
def test_pages_are_rdma_capable_where_the_device_allows():
    supported = driver.get("cuDeviceGetAttribute", control.ATTRIBUTES["rdma_pages"], 0)
    with cm.Arena(0).allocate(1) as buffer:
        assert page_is_rdma_capable(buffer.ptr) == bool(supported)


@pytest.mark.simulated
def test_a_device_without_rdma_or_export_still_has_pages():
    control.set_attribute(0, "rdma_pages", 0)
    control.set_attribute(0, "exportable_pages", 0)
    with cm.Arena(0).allocate(1) as buffer:
        assert not page_is_rdma_capable(buffer.ptr)


@pytest.mark.simulated
def test_a_device_without_virtual_memory_needs_slabs_and_says_so():
    control.set_attribute(0, "virtual_memory", 0)
    with pytest.raises(cm.UnsupportedError, match="upstream"):
        cm.Arena(0)

    assert holds_data(cm.Arena(0, upstream=cm.MemPool(0)).allocate(1))


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemSetAccess"])
def test_pages_go_without_rdma_where_the_driver_rejects_it_and_say_so_once(call, capfd):
    arena = cm.Arena(0)
    with control.fail(call, "UNKNOWN", times=2):  # the first attempt, and the one that rules out chance
        first = arena.allocate(4 * MiB)
    later = arena.allocate(4 * MiB)

    assert holds_data(first) and not page_is_rdma_capable(first.ptr) and not page_is_rdma_capable(later.ptr)
    assert capfd.readouterr().err.count(f"{call} rejected pages for GPUDirect RDMA on device 0") == 1


@pytest.mark.simulated
def test_a_failure_that_is_not_the_rdma_flags_leaves_it_on(capfd):
    arena = cm.Arena(0)
    with control.fail("cuMemSetAccess", "UNKNOWN", times=None), pytest.raises(cm.CudaError, match="UNKNOWN"):
        arena.allocate(MiB)
    with control.fail("cuMemSetAccess", "UNKNOWN"):
        buffer = arena.allocate(MiB)

    assert page_is_rdma_capable(buffer.ptr)
    assert capfd.readouterr().err == ""


@pytest.mark.simulated
@pytest.mark.parametrize("is_integrated", [False, True])
def test_an_integrated_gpu_is_asked_for_more_than_it_calls_free(is_integrated):
    """Its figure leaves out the page cache, which the kernel gives up on demand."""
    control.set_attribute(0, "integrated", is_integrated)
    arena = cm.Arena(0)
    with driver.context():
        page_cache = [driver.get("cuMemAlloc", driver.free_memory() - 16 * MiB)]
        control.before("cuMemCreate", lambda: driver.call("cuMemFree", page_cache.pop()))
        if is_integrated:
            assert holds_data(arena.allocate(64 * MiB))
        else:
            with pytest.raises(cm.OutOfMemoryError):
                arena.allocate(64 * MiB)
            driver.call("cuMemFree", page_cache.pop())


@pytest.mark.simulated
def test_an_integrated_gpu_that_is_full_moves_idle_pages_and_then_refuses():
    control.set_attribute(0, "integrated", 1)
    arena = cm.Arena(0)
    buffers = [arena.allocate(20 * MiB) for _ in range(4)]
    del buffers[::2]
    with driver.context():
        filling = driver.get("cuMemAlloc", driver.free_memory())
        with arena.allocate(40 * MiB), pytest.raises(cm.OutOfMemoryError):
            arena.allocate(2 * MiB)
        driver.call("cuMemFree", filling)

    assert arena.stats().peak_reserved == 80 * MiB


def test_slabs_are_shared_and_go_back_whole(allocator):
    arena = cm.Arena(upstream=allocator)
    buffers = [arena.allocate(size) for size in (1000, 2000, 3 * MiB)]
    assert (arena.device, arena.memory_type) == (allocator.device, allocator.memory_type)
    assert (allocator.stats().live_count, allocator.stats().used) == (2, arena.stats().reserved)

    del buffers[1:]
    assert reserved_after_trim(arena) == allocator.stats().used == 2 * MiB
    del buffers, arena
    assert allocator.stats().used == 0


@pytest.mark.gpu
def test_alignment_that_the_upstream_gives_anyway_adds_nothing_to_a_slab():
    arena = cm.Arena(upstream=cm.Arena(cm.HOST), limit=8 * MiB)

    assert arena.allocate(8 * MiB, alignment=512).ptr % 512 == 0


def test_a_slab_that_is_less_aligned_than_expected_is_followed_by_a_larger_one():
    upstream = cm.Arena(cm.HOST)
    _shift = upstream.allocate(2 * MiB + 256)
    arena = cm.Arena(upstream=upstream)

    buffer = arena.allocate(8 * MiB, alignment=512)

    assert (buffer.ptr % 512, arena.stats().reserved) == (0, 18 * MiB)


def test_a_block_never_spans_two_slabs():
    pool = cm.MemPool(0)
    arena = cm.Arena(upstream=pool)
    buffers = [arena.allocate(2 * MiB) for _ in range(4)]
    buffers.clear()
    with arena.allocate(6 * MiB) as buffer, driver.context():
        base, size = ctypes.c_uint64(), ctypes.c_uint64()
        driver.call("cuMemGetAddressRange", ctypes.byref(base), ctypes.byref(size), buffer.ptr)
        assert buffer.ptr + buffer.size <= base.value + size.value
        assert driver.owning_pool(buffer.ptr) == pool.handle


@pytest.mark.parametrize("limited", ["arena", "upstream"])
def test_idle_slabs_make_room_for_a_larger_one(limited):
    upstream = cm.Arena(cm.HOST)
    arena = cm.Arena(upstream=upstream)
    (arena if limited == "arena" else upstream).limit = 16 * MiB
    buffers = [arena.allocate(4 * MiB) for _ in range(4)]
    del buffers[1:]

    with arena.allocate(12 * MiB), pytest.raises(cm.OutOfMemoryError):
        arena.allocate(1)


def test_a_wrong_or_closed_upstream_is_named():
    with pytest.raises(TypeError, match="upstream must be an Allocator"):
        cm.Arena(upstream="host")
    upstream = cm.create_allocator("host")
    with pytest.raises(ValueError, match="upstream gives host memory"):
        cm.Arena(upstream=upstream, pinned=True)
    upstream.close()
    with pytest.raises(ValueError, match=f"closed {type(upstream).__name__}"):
        cm.Arena(upstream=upstream).allocate(1)


@pytest.mark.gpu
def test_an_upstream_on_another_device_is_refused():
    with pytest.raises(cm.DeviceMismatchError):
        cm.Arena(0, upstream=cm.Arena(cm.HOST))


@pytest.mark.multi_gpu
def test_peer_access_covers_pages_mapped_before_and_after_it_is_granted():
    arena = cm.Arena(0)
    before = arena.allocate(20 * MiB)
    assert not arena.is_accessible_from(1) and not device_can_write(1, before.ptr)

    arena.enable_access_from(1)
    after = arena.allocate(20 * MiB)
    peer = cm.Stream(1)
    for buffer in (before, after):
        fill(buffer, 5, peer)
        assert contents(buffer, peer) == {5}
    assert arena.is_accessible_from(1)

    arena.disable_access_from(1)
    later = arena.allocate(20 * MiB)
    assert not any(device_can_write(1, buffer.ptr) for buffer in (before, after, later))


@pytest.mark.multi_gpu
@pytest.mark.parametrize("upstream", ["cuda", "cuda-pool", "cuda-arena"])
def test_peer_access_to_slabs_is_passed_on_to_their_upstream(upstream):
    arena, peer = cm.Arena(upstream=cm.create_allocator(upstream, 0)), cm.Stream(1)
    before = arena.allocate(MiB, cm.SYNC)
    arena.enable_access_from(1)
    for buffer in (before, arena.allocate(40 * MiB, cm.SYNC)):
        fill(buffer, 5, peer)
        assert contents(buffer, peer) == {5}

    assert arena.is_accessible_from(1)
    arena.disable_access_from(1)
    assert not arena.is_accessible_from(1)


@pytest.mark.simulated
def test_peer_access_that_fails_changes_nothing():
    arena = cm.Arena(0)
    buffer = arena.allocate(40 * MiB)
    with pytest.raises(ValueError, match="no device 99"):
        arena.enable_access_from(1, 99)
    with control.fail("cuMemSetAccess", "UNKNOWN", after=1), pytest.raises(cm.CudaError):
        arena.enable_access_from(1)
    for device in (0, 1):
        control.set_attribute(device, "peer_access", 0)
    with pytest.raises(cm.UnsupportedError, match="device 1 has no peer access to device 0"):
        arena.enable_access_from(1)

    assert not arena.is_accessible_from(1) and not device_can_write(1, buffer.ptr)


@pytest.mark.gpu
def test_the_owner_always_has_access_and_the_host_never():
    arena = cm.Arena(0)
    arena.enable_access_from(0)
    with pytest.raises(ValueError, match="its own memory"):
        arena.disable_access_from(0)
    with pytest.raises(cm.UnsupportedError, match="pinned=True"):
        cm.Arena(cm.HOST).enable_access_from(0)

    assert arena.is_accessible_from(0) and not arena.is_accessible_from(cm.HOST)
