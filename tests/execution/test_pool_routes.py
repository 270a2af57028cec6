"""Which pool serves an op. The driver is asked, not our own records."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

import cymempool as cm
from cymempool import ops
from tests.execution.routes import ROUTES, awaited, held
from tests.support import driver
from tests.support.memory import pinned_arena

MIB = 1 << 20
SIZE = 1024
ALLOCATING = {
    "empty": (lambda source: ops.empty(SIZE, "uint8"), None),
    "zeros": (lambda source: ops.zeros(SIZE, "uint8"), 0),
    "ones": (lambda source: ops.ones(SIZE, "uint8"), 1),
    "full": (lambda source: ops.full(SIZE, 7, "uint8"), 7),
    "from_host": (lambda source: ops.from_host(np.full(SIZE, 9, "uint8")), 9),
    "copy": (ops.copy, 5),
    "with_context": (lambda source: ops.with_context(lambda context: context.allocate(SIZE)), None),
    "then": (lambda source: ops.value(3).then(lambda byte: ops.full(SIZE, byte, "uint8")), 3),
    "shared": (lambda source: ops.ones(SIZE, "uint8").shared(), 1),
    "unzip": (lambda source: ops.zip(ops.value(0), ops.ones(SIZE, "uint8")).unzip(2)[1], 1),
}


def allocation(size=SIZE):
    return ops.with_context(lambda context: (context.pool, context.allocate(size)))


def default_pool():
    return driver.get("cuDeviceGetDefaultMemPool", 0)


def run_allocating(name, route, device, source):
    make, byte = ALLOCATING[name]
    value = ROUTES[route](make(source), device)
    if byte is not None:
        assert value.to_host().tobytes() == bytes([byte]) * SIZE
    return getattr(value, "buffer", value)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALLOCATING)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_and_op_allocates_from_the_driver_pool(route, name):
    source = ops.full(SIZE, 5, "uint8").sync()
    pool = cm.MemPool(0)
    cm.set_device_pool(0, pool)

    buffer = run_allocating(name, route, 0, source)

    assert driver.owning_pool(source.buffer.ptr) == default_pool()
    assert driver.owning_pool(buffer.ptr) == pool.handle


@pytest.mark.parametrize("name", ALLOCATING)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_and_op_allocates_in_the_arenas_range(route, name, device):
    source = ops.full(SIZE, 5, "uint8").sync()
    arena, decoy = cm.Arena(device), cm.Arena(device)
    first_block = arena.allocate(SIZE)
    cm.set_device_pool(device, decoy)

    with cm.using_pool(arena):
        buffer = run_allocating(name, route, device, source)

    assert 0 < abs(buffer.ptr - first_block.ptr) < arena.stats().reserved
    assert decoy.stats().total_count == 0


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_to_host_uses_the_hosts_pinned_pool(route):
    source = ops.ones(SIZE, "uint8").sync()
    pinned = pinned_arena()
    first_block = pinned.allocate(SIZE)

    with cm.using_pool(pinned):
        array = ROUTES[route](ops.to_host(source), 0)

    assert 0 < abs(array.ctypes.data - first_block.ptr) < pinned.stats().reserved
    assert array.sum() == SIZE


@pytest.mark.gpu
class TestPoolLifeAndRegistry:
    def test_create_and_drop_mem_pool(self):
        pool = cm.MemPool(0)
        gone = weakref.ref(pool)
        assert pool.handle not in (0, default_pool())
        del pool
        assert gone() is None

    def test_default_mem_pool_is_not_owned(self):
        assert cm.MemPool.default(0).handle == default_pool()
        gc.collect()
        assert driver.owning_pool(allocation().sync()[1].ptr) == default_pool()

    @pytest.mark.parametrize(("given", "expected"), [(None, 2**64 - 1), (MIB, MIB)])
    def test_set_release_threshold(self, given, expected):
        pool = cm.MemPool(0, release_threshold=given)
        assert driver.pool_attribute(pool.handle, "release_threshold") == expected

    def test_set_and_get_device_pool(self):
        pool = cm.MemPool(0)
        assert cm.get_device_pool(0) is None
        cm.set_device_pool(0, pool)
        assert cm.get_device_pool(0) is pool

    def test_clear_device_pool_reverts_to_none(self):
        cm.set_device_pool(0, cm.MemPool(0))
        cm.clear_device_pool(0)
        assert cm.get_device_pool(0) is None

    def test_set_device_pool_rejects_cross_device_pool(self):
        with pytest.raises(cm.DeviceMismatchError, match=r"device 0.*device 99") as caught:
            cm.set_device_pool(99, cm.MemPool(0))
        assert (caught.value.expected, caught.value.actual) == (99, 0)
        assert cm.get_device_pool(0) is None

    @pytest.mark.parametrize("route", ROUTES)
    def test_the_context_of_each_route_has_the_devices_pool(self, route):
        pool = cm.MemPool(0)
        cm.set_device_pool(0, pool)
        seen, buffer = ROUTES[route](allocation(512), 0)
        assert seen is pool
        assert driver.owning_pool(buffer.ptr) == pool.handle

    def test_alloc_without_pool_uses_default(self):
        seen, buffer = allocation().sync()
        assert seen is None
        assert driver.owning_pool(buffer.ptr) == default_pool()

    def test_switch_between_pools(self):
        for pool in [cm.MemPool(0), cm.MemPool(0)]:
            cm.set_device_pool(0, pool)
            assert driver.owning_pool(allocation().sync()[1].ptr) == pool.handle
        cm.clear_device_pool(0)
        self.test_alloc_without_pool_uses_default()

    def test_mem_stats_start_at_zero_track_an_op_and_reset(self):
        pool = cm.MemPool(0)
        cm.set_device_pool(0, pool)
        stream = cm.Stream(0)

        def figures():
            stream.synchronize()
            theirs = tuple(driver.pool_attribute(pool.handle, f"used_mem_{x}") for x in ("current", "high"))
            assert (pool.stats().used, pool.stats().peak_used) == theirs
            return theirs

        assert figures() == (0, 0)
        large, small = ops.zip(ops.empty(MIB, "uint8"), ops.empty(SIZE, "uint8")).sync_on(stream)
        assert figures() == (MIB + SIZE, MIB + SIZE)
        del large
        assert figures() == (SIZE, MIB + SIZE)
        pool.reset_peaks()
        assert (pool.stats().used, pool.stats().peak_used) == (small.buffer.size, SIZE)


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["replace", "clear"])
def test_pool_is_frozen_at_scheduling_time(change):
    stream = cm.Stream(0)
    source = ops.ones(4).sync_on(stream)
    ops.to_host(source).sync()
    cm.set_device_pool(0, cm.MemPool(0))
    handle = cm.get_device_pool(0).handle
    with held(stream):
        # The allocation comes after data that the gate holds back, and so after the change.
        future = ops.to_host(source).then(lambda _: allocation()).schedule(cm.SingleStream(stream))
        cm.set_device_pool(0, cm.MemPool(0)) if change == "replace" else cm.clear_device_pool(0)
        gc.collect()
        assert not future.done()

    assert driver.owning_pool(future.result()[1].ptr) == handle


def test_building_an_op_captures_no_pool(device):
    cm.set_device_pool(device, cm.Arena(device))
    op = allocation()
    later = cm.Arena(device)
    cm.set_device_pool(device, later)
    assert op.sync()[1].allocator is later


def test_a_change_from_inside_the_op_does_not_reach_it(device):
    first = cm.Arena(device)
    cm.set_device_pool(device, first)
    op = ops.value(None).inspect(lambda _: cm.clear_device_pool(device)).then(lambda _: ops.empty(4))
    assert op.sync().buffer.allocator is first


def test_a_future_takes_its_pool_to_another_thread(device):
    with cm.using_pool(cm.Arena(device)) as arena:
        future = ops.ones(4).schedule()
    found = []
    thread = threading.Thread(target=lambda: found.extend([future.result(), asyncio.run(awaited(future))]))
    thread.start()
    thread.join()
    assert [tensor.buffer.allocator for tensor in found] == [arena, arena]


def test_using_pool_is_per_task(device):
    async def tenant(pool):
        with cm.using_pool(pool):
            served = []
            for _ in range(5):
                await asyncio.sleep(0)
                served.append((await ops.ones(8)).buffer.allocator)
            return served

    async def main():
        return await asyncio.gather(*map(tenant, pools))

    pools = [cm.Arena(device), cm.Arena(device)]
    assert asyncio.run(main()) == [[pool] * 5 for pool in pools]
