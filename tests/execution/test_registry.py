import asyncio
import weakref

import pytest

import cymempool as cm
from tests.support.memory import on_new_thread


def test_a_pool_is_set_read_and_cleared_for_the_whole_process():
    pool = cm.Arena(cm.HOST)
    assert cm.get_device_pool(cm.HOST) is None

    on_new_thread(lambda: cm.set_device_pool(cm.HOST, pool))
    assert cm.get_device_pool(cm.HOST) is cm.pool_for_stream(cm.Stream(cm.HOST)) is pool

    cm.clear_device_pool(cm.HOST)
    cm.clear_device_pool(cm.HOST)
    assert cm.get_device_pool(cm.HOST) is None


def test_the_registry_holds_its_pool_until_cleared():
    cm.set_device_pool(cm.HOST, cm.Arena(cm.HOST))
    reference = weakref.ref(cm.get_device_pool(cm.HOST))
    assert reference() is not None

    cm.clear_device_pool(cm.HOST)
    assert reference() is None


@pytest.mark.gpu
@pytest.mark.parametrize("device", [99, cm.HOST])
def test_a_pool_for_another_device_is_refused_and_nothing_changes(device):
    registered = cm.MemPool(0)
    cm.set_device_pool(0, registered)
    with pytest.raises(cm.DeviceMismatchError, match="pool is for device 0") as caught:
        cm.set_device_pool(device, cm.Arena(0))

    assert (caught.value.expected, caught.value.actual) == (device, 0)
    assert (cm.get_device_pool(0), cm.get_device_pool(cm.HOST)) == (registered, None)


@pytest.mark.parametrize("pool", [None, "cuda-arena", cm.Arena])
def test_only_an_allocator_can_be_a_pool(pool):
    with pytest.raises(TypeError, match="must be an Allocator"):
        cm.set_device_pool(cm.HOST, pool)
    with pytest.raises(TypeError, match="must be an Allocator"):
        cm.using_pool(pool)


@pytest.mark.gpu
def test_using_pool_nests_and_wins_for_its_own_device_and_thread():
    registered, outer, inner, host = cm.Arena(0), cm.Arena(0), cm.Arena(0), cm.Arena(cm.HOST)
    stream = cm.Stream(0)
    cm.set_device_pool(0, registered)
    with cm.using_pool(outer), cm.using_pool(host):
        with cm.using_pool(inner):
            assert cm.pool_for_stream(stream) is inner
        assert cm.pool_for_stream(stream) is outer
        assert cm.get_device_pool(0) is on_new_thread(lambda: cm.pool_for_stream(stream)) is registered

    assert cm.pool_for_stream(stream) is registered


def test_using_pool_is_per_task():
    async def tenant(pool):
        with cm.using_pool(pool):
            await asyncio.sleep(0)
            return cm.ExecutionContext(cm.Stream(cm.HOST)).pool

    async def both():
        return await asyncio.gather(*map(tenant, pools))

    pools = [cm.Arena(cm.HOST), cm.Arena(cm.HOST)]
    assert asyncio.run(both()) == pools
