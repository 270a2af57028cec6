import ctypes

import pytest

from tests.simdriver.calls import NO_ACCESS, PAGE, grant, outcome
from tests.support import driver

pytestmark = [pytest.mark.simulated, pytest.mark.multi_gpu]


@pytest.fixture
def far(make):
    """A stream of device 1."""
    stream = make.stream(device=1)
    yield stream
    driver.synchronize(stream)


def reach(ptr, stream):
    target = ctypes.create_string_buffer(16)
    return outcome("cuMemsetD8Async", ptr, 1, 16, stream), outcome("cuMemcpyAsync", target, ptr, 16, stream)


def test_a_peer_reaches_a_pool_only_while_it_has_access(make, stream, far):
    pool = make.pool()
    ptr = make.block(pool, 512, stream)
    assert reach(ptr, far) == ("INVALID_VALUE", "INVALID_VALUE")
    driver.call("cuMemPoolSetAccess", pool, grant(index=1), 1)
    assert reach(ptr, far) == ("SUCCESS", "SUCCESS")
    driver.call("cuMemPoolSetAccess", pool, grant(index=1, flags=NO_ACCESS), 1)
    assert reach(ptr, far) == ("INVALID_VALUE", "INVALID_VALUE")


def test_access_is_granted_to_each_mapping(make, far):
    base = make.addresses(2 * PAGE)
    make.mapping(base)
    driver.call("cuMemSetAccess", base, PAGE, grant(index=1), 1)
    make.mapping(base + PAGE)
    assert reach(base, far) == ("SUCCESS", "SUCCESS")
    assert reach(base + PAGE - 8, far) == ("INVALID_VALUE", "INVALID_VALUE")


def test_plain_memory_can_be_copied_but_not_filled_without_peer_access(make, far):
    ptr = make.memory()
    assert reach(ptr, far) == ("INVALID_VALUE", "SUCCESS")
    with driver.context(1):
        driver.call("cuCtxEnablePeerAccess", driver.primary_context(0), 0)
        result = reach(ptr, far)
        driver.call("cuCtxDisablePeerAccess", driver.primary_context(0))
    assert result == ("SUCCESS", "SUCCESS")


def test_devices_that_are_not_peers_cannot_be_granted_access(make, controls):
    controls.set_attribute(1, "peer_access", 0)
    assert driver.get("cuDeviceCanAccessPeer", 0, 1) == 0
    assert outcome("cuMemPoolSetAccess", make.pool(), grant(index=1), 1) == "INVALID_DEVICE"
    ptr = make.mapping(make.addresses(PAGE))
    assert outcome("cuMemSetAccess", ptr, PAGE, grant(index=1), 1) == "INVALID_DEVICE"


def test_each_device_has_its_own_memory_and_legacy_stream(make):
    before = driver.free_memory(1)
    make.memory(PAGE)
    assert driver.free_memory(1) == before
    with make.gate(driver.LEGACY):
        assert driver.is_idle(driver.LEGACY, device=1)
