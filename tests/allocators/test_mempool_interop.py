"""A pool made here works in cuda.bindings, cuda.core and RMM, and theirs work here."""

import pytest

import cymempool as cm
from tests.support import driver

pytestmark = pytest.mark.gpu
bindings = pytest.importorskip("cuda.bindings.driver")


def checked(result):
    assert result[0] == 0
    return result[-1]


@pytest.fixture(autouse=True)
def current_context():
    with driver.context(0):
        yield


def test_our_pool_in_cuda_bindings():
    pool, stream = cm.MemPool(0), cm.Stream(0)

    ptr = checked(bindings.cuMemAllocFromPoolAsync(8192, pool.handle, stream.handle))

    assert pool.attributes.used_mem_current == 8192
    checked(bindings.cuMemFreeAsync(ptr, stream.handle))


def test_pool_of_cuda_bindings_here():
    properties = bindings.CUmemPoolProps()
    properties.allocType = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    handle = checked(bindings.cuMemPoolCreate(properties))

    with cm.MemPool.from_handle(handle).allocate(256) as buffer:
        assert driver.owning_pool(buffer.ptr) == int(handle)
    del buffer

    checked(bindings.cuMemPoolDestroy(handle))


def test_our_pool_in_cuda_core():
    core = pytest.importorskip("cuda.core")
    pool = cm.MemPool(0)
    # cuda.core takes a pool only as the device's current one.
    driver.call("cuDeviceSetMemPool", 0, pool.handle)
    try:
        resource = core.DeviceMemoryResource(core.Device(0))
        buffer = resource.allocate(8192, stream=core.LEGACY_DEFAULT_STREAM)

        assert driver.owning_pool(int(buffer.handle)) == pool.handle
        buffer.close()
    finally:
        driver.call("cuDeviceSetMemPool", 0, cm.MemPool.default(0).handle)


def test_pool_of_cuda_core_here():
    core = pytest.importorskip("cuda.core")
    resource = core.DeviceMemoryResource(core.Device(0), core.DeviceMemoryResourceOptions())

    with cm.MemPool.from_handle(resource.handle).allocate(8192) as buffer:
        assert resource.attributes.used_mem_current == 8192
    del buffer


@pytest.mark.real
def test_our_pool_in_rmm():
    rmm = pytest.importorskip("rmm")
    pool = cm.MemPool(0)
    view = rmm.mr.CudaAsyncViewMemoryResource(bindings.CUmemoryPool(pool.handle))

    buffer = rmm.DeviceBuffer(size=8192, mr=view)

    assert driver.owning_pool(buffer.ptr) == pool.handle
    del buffer, view
