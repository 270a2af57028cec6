"""What an allocator holds lasts as long as it is needed, and no longer."""

import gc
import weakref

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver


def trim_every_pool():
    with control.fail("cuMemAlloc", "OUT_OF_MEMORY", times=None), pytest.raises(cm.OutOfMemoryError):
        cm.create_allocator("cuda", 0).allocate(256)


@pytest.mark.simulated
def test_pool_that_is_being_destroyed_cannot_be_got_hold_of():
    pool = cm.MemPool(0)
    reference, alive = weakref.ref(pool), []
    control.before("cuMemPoolDestroy", lambda: alive.append(reference() is not None))

    del pool

    assert alive == [False]


@pytest.mark.simulated
def test_handle_outlives_a_trim_through_a_view_that_is_dropped_meanwhile():
    owner = cm.MemPool(0)
    pools = [cm.MemPool.from_handle(owner.handle), owner]  # the newest is trimmed first
    destroyed = control.calls("cuMemPoolDestroy")
    del owner
    control.before("cuMemPoolTrimTo", pools.clear)

    trim_every_pool()

    assert control.calls("cuMemPoolDestroy") == destroyed + 1


@pytest.mark.simulated
def test_other_pools_leave_the_view_of_a_detached_pool_alone():
    owner = cm.MemPool(0)
    view = cm.MemPool.from_handle(owner.handle)
    view.allocate(256).close()
    driver.synchronize(driver.LEGACY)
    handle = owner.detach()

    trim_every_pool()

    assert driver.pool_attribute(handle, "reserved_mem_current") > 0
    driver.call("cuMemPoolDestroy", handle)


@pytest.mark.simulated
@pytest.mark.multi_gpu
def test_peer_access_given_through_a_view_is_revoked_with_the_pool():
    pool = cm.MemPool(0)
    cm.MemPool.from_handle(pool.handle).enable_access_from(1)
    calls = control.calls("cuMemPoolSetAccess")

    del pool

    assert control.calls("cuMemPoolSetAccess") == calls + 1


def test_custom_allocator_made_of_its_own_methods_is_collected():
    class Mine(cm.CustomAllocator):
        def __init__(self):
            super().__init__(self.take, self.give_back, memory_type="host")

        def take(self, size):
            return 1 << 20

        def give_back(self, ptr, size):
            pass

    Mine().allocate(1).close()
    gc.collect()

    assert not any(type(thing) is Mine for thing in gc.get_objects())


def test_custom_allocators_buffer_in_a_garbage_cycle_is_freed():
    freed = []
    allocator = cm.CustomAllocator(lambda size: 1 << 20, lambda ptr, _: freed.append(ptr), memory_type="host")
    cycle = [allocator.allocate(1)]
    cycle.append(cycle)

    del allocator, cycle
    gc.collect()

    assert freed == [1 << 20]
