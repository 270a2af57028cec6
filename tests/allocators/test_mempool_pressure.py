"""A driver pool's freed memory is not stranded, and is waited for, when the device is full."""

import time

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@pytest.fixture
def half():
    """A size that fits on the device once but not twice. All but 2 GiB is taken meanwhile, to be quick."""
    with driver.on(driver.LEGACY):
        ballast = driver.get("cuMemAlloc", max(driver.free_memory() - 2048 * MIB, 1))
    yield driver.free_memory() * 6 // 10 // (32 * MIB) * 32 * MIB
    driver.open_all_gates()
    with driver.on(driver.LEGACY):
        driver.call("cuMemFree", ballast)


@pytest.fixture(params=["own", "foreign", "legacy"])
def stream(request):
    if request.param != "foreign":
        yield cm.Stream(0) if request.param == "own" else cm.Stream.default(0)
        return
    handle = driver.create_stream()
    yield cm.Stream.from_handle(handle)
    driver.destroy_stream(handle)


@pytest.mark.parametrize("asker", ["cuda-pool", "cuda-arena", "cuda"])
def test_finished_free_comes_back_though_its_stream_was_never_synchronized(half, stream, asker):
    holder, other = cm.MemPool(0), cm.create_allocator(asker, 0)
    other.wait_timeout = 0
    buffer = holder.allocate(half, stream)
    driver.delay(stream, 0.01)
    buffer.close()
    control.settle() if control.active() else time.sleep(0.1)

    assert other.allocate(half, cm.SYNC).size == half
    assert holder.stats().reserved == 0


@pytest.mark.parametrize("asker", ["cuda-pool", "cuda-arena"])
def test_sibling_waits_for_a_pending_free(half, stream, asker):
    holder, other, elsewhere = cm.MemPool(0), cm.create_allocator(asker, 0), cm.Stream(0)
    buffer = holder.allocate(half, stream)
    gate = driver.Gate(stream)
    buffer.close()
    gate.open_after(0.2)

    assert other.allocate(half, elsewhere).size == half
    assert gate.is_open


def test_pool_waits_for_the_sum_of_its_own_pending_frees(half):
    pool, streams = cm.MemPool(0), [cm.Stream(0) for _ in range(4)]
    pool.attributes.reuse_allow_internal_dependencies = False
    buffers = [pool.allocate(half // 3, stream) for stream in streams[1:]]
    for buffer in buffers:
        driver.Gate(buffer.stream).open_after(0.2)
        buffer.close()

    assert pool.allocate(half, streams[0]).size == half


def test_wait_has_a_deadline(half):
    holder, other, stream = cm.MemPool(0), cm.MemPool(0), cm.Stream(0)
    other.wait_timeout = 0.05
    buffer = holder.allocate(half, stream)
    with driver.Gate(stream).open_after(10):
        buffer.close()
        with pytest.raises(cm.OutOfMemoryError):
            other.allocate(half, cm.SYNC)


@pytest.mark.timeout(60)
def test_no_wait_when_nothing_is_on_its_way(half):
    holder, other = cm.MemPool(0), cm.MemPool(0)
    other.wait_timeout = 1e6
    holder.allocate(256).close()

    with holder.allocate(half), pytest.raises(cm.OutOfMemoryError):
        other.allocate(half)

    assert other.stats().reserved == 0


@pytest.mark.simulated
def test_trim_synchronizes_on_a_finished_free_as_the_real_driver_needs(stream):
    pool = cm.MemPool(0)
    pool.allocate(256, stream).close()
    control.settle()
    before = control.calls("cuEventSynchronize")

    pool.trim_to(0)

    assert control.calls("cuEventSynchronize") > before


@pytest.mark.simulated
def test_short_lived_streams_are_not_kept():
    pool, before = cm.MemPool(0), control.live()
    for _ in range(200):
        pool.allocate(256, cm.Stream(0)).close()
        control.settle()

    assert control.live()["streams"] - before["streams"] <= 20
