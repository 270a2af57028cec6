import weakref

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver


def default_pool(device=0):
    return driver.get("cuDeviceGetDefaultMemPool", device)


@pytest.mark.gpu
def test_later_changes_to_the_registry_do_not_reach_a_context():
    cm.set_device_pool(0, cm.MemPool(0))
    handle, reference = cm.get_device_pool(0).handle, weakref.ref(cm.get_device_pool(0))
    context = cm.ExecutionContext(cm.Stream(0))
    second = cm.MemPool(0)
    cm.set_device_pool(0, second)
    with context.allocate(1000, alignment=4096) as buffer:
        assert (driver.owning_pool(buffer.ptr), buffer.ptr % 4096) == (handle, 0)
        assert buffer.stream is context.stream
    cm.clear_device_pool(0)

    assert context.pool is reference()
    assert second.stats().total_count == 0


@pytest.mark.gpu
def test_with_no_pool_it_uses_the_drivers_current_pool_and_changes_no_setting():
    threshold = driver.pool_attribute(default_pool(), "release_threshold")
    context = cm.ExecutionContext()
    cm.set_device_pool(0, cm.Arena(0))
    with context.allocate(1000) as buffer:
        assert (context.pool, context.device, context.stream) == (None, 0, cm.Stream.default(0))
        assert driver.owning_pool(buffer.ptr) == default_pool()

    assert driver.pool_attribute(default_pool(), "release_threshold") == threshold


@pytest.mark.simulated
def test_with_no_pool_the_call_is_cu_mem_alloc_async():
    before = control.calls("cuMemAllocAsync")
    cm.ExecutionContext(cm.Stream(0)).allocate(1)

    assert control.calls("cuMemAllocAsync") == before + 1


@pytest.mark.multi_gpu
def test_the_pool_is_that_of_the_streams_device_and_not_the_current_one():
    pools = [cm.MemPool(0), cm.MemPool(1)]
    for device, pool in enumerate(pools):
        cm.set_device_pool(device, pool)
    with driver.context(0):
        context = cm.ExecutionContext(cm.Stream(1))
        buffer = context.allocate(8)

    assert (context.device, driver.owning_pool(buffer.ptr)) == (1, pools[1].handle)


def test_a_given_pool_wins_and_picks_the_default_stream():
    given = cm.Arena(cm.HOST)
    with cm.using_pool(cm.Arena(cm.HOST)):
        context = cm.ExecutionContext(pool=given)

    assert (context.pool, context.device, context.stream) == (given, cm.HOST, cm.Stream.default(cm.HOST))
    assert context.allocate(8).allocator is given


def test_on_the_host_with_no_pool_it_gives_plain_memory():
    context = cm.ExecutionContext(cm.Stream(cm.HOST))

    assert (context.pool, context.allocate(8).allocator.memory_type) == (None, "host")


@pytest.mark.gpu
def test_a_pool_for_another_device_than_the_streams_is_refused():
    with pytest.raises(cm.DeviceMismatchError):
        cm.ExecutionContext(cm.Stream(cm.HOST), pool=cm.Arena(0))


def test_a_context_cannot_be_changed():
    pool = cm.Arena(cm.HOST)
    context = cm.ExecutionContext(pool=pool)
    for name in ("stream", "device", "pool", "anything"):
        with pytest.raises(AttributeError):
            setattr(context, name, None)
    context.__init__(pool=cm.Arena(cm.HOST))

    assert context.pool is pool
