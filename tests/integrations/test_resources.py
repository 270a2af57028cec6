"""The libraries that free by address: cuda.core and RMM."""

import importlib.util

import pytest

import cymempool as cm
from tests.integrations.libraries import CudaCore, Rmm, each
from tests.support import driver
from tests.support.memory import MiB, on_new_thread
from tests.support.processes import run_python

with_cuda_core = each([pytest.param(CudaCore, marks=pytest.mark.gpu)])
needs_rmm = pytest.mark.skipif(not importlib.util.find_spec("rmm"), reason="needs RMM")


@pytest.fixture
def device(library):
    device = library.core.Device(0)
    device.set_current()
    return device


@with_cuda_core
def test_every_threads_device_has_the_resource_until_it_is_given_another(library, device):
    ours = device.memory_resource

    def on_another_thread():
        theirs = library.core.Device(0)
        found, theirs.memory_resource = theirs.memory_resource, library.core.LegacyPinnedMemoryResource()
        return found, theirs.memory_resource

    found, given = on_new_thread(on_another_thread)

    assert found is ours is device.memory_resource
    assert isinstance(ours, library.core.MemoryResource)
    assert isinstance(given, library.core.LegacyPinnedMemoryResource)


@with_cuda_core
def test_a_buffer_describes_itself(device):
    buffer = device.allocate(100, stream=device.default_stream)

    assert (buffer.size, buffer.device_id) == (100, 0)
    assert (buffer.is_device_accessible, buffer.is_host_accessible, buffer.is_managed) == (True, False, False)


@with_cuda_core
def test_a_buffer_can_be_closed_on_another_stream_once_its_own_is_closed(device):
    first, second = device.create_stream(), device.create_stream()
    buffer = device.allocate(MiB, stream=first)
    address = int(buffer.handle)
    first.close()

    with driver.Gate(int(second.handle)):
        buffer.close(second)
        assert int(device.allocate(MiB, stream=device.create_stream()).handle) != address
    assert cm.get_device_pool(0).stats().used == 0


@with_cuda_core
def test_a_dropped_buffer_is_freed_on_its_own_stream_even_if_that_was_closed(device):
    stream, other = device.create_stream(), device.create_stream()
    buffer = device.allocate(MiB, stream=stream)
    address = int(buffer.handle)

    with driver.Gate(int(stream.handle)):
        stream.close()
        del buffer
        later = [device.allocate(MiB, stream=each) for each in (device.default_stream, other)]
        assert address not in [int(each.handle) for each in later]
    assert cm.get_device_pool(0).stats().used == 2 * MiB


@with_cuda_core
def test_a_buffer_that_is_closed_on_the_default_stream_is_freed_there(device):
    stream = device.create_stream()
    buffer = device.allocate(MiB, stream=stream)
    address = int(buffer.handle)

    with driver.Gate(driver.LEGACY):
        buffer.close(device.default_stream)
        elsewhere = device.allocate(MiB, stream=stream)
        assert int(elsewhere.handle) != address
        assert int(device.allocate(MiB, stream=device.default_stream).handle) == address


@with_cuda_core
def test_a_wrong_size_is_ignored_and_a_wrong_address_or_stream_refused(device):
    resource, stream = device.memory_resource, device.default_stream
    kept = resource.allocate(MiB, stream=stream)
    address = resource._blocks.allocate(2 * MiB, stream)

    resource.deallocate(address, 1, stream=stream)

    with pytest.raises(ValueError, match="already been freed"):
        resource.deallocate(address, 2 * MiB, stream=stream)
    with pytest.raises(TypeError, match="not NoneType"):
        resource.allocate(MiB, stream=None)
    assert cm.get_device_pool(0).stats().used == kept.size


@each([pytest.param(Rmm, marks=pytest.mark.real)])
def test_rmms_buffers_grow_and_keep_their_data_and_its_adaptors_stack_on_top(library):
    rmm = library.rmm
    counting = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    rmm.mr.set_current_device_resource(counting)
    buffer = rmm.DeviceBuffer.to_device(b"abc")
    buffer.resize(MiB)

    assert buffer.tobytes()[:3] == b"abc"
    assert cm.get_device_pool(0).stats().used == counting.allocation_counts.current_bytes == MiB


@pytest.mark.gpu
@needs_rmm
def test_an_adapted_rmm_resource_is_given_our_streams():
    run_python("""
        import rmm
        from cymempool._allocators.rmm_streams import RmmStreams
        driver.call("cuCtxSetCurrent", driver.primary_context())
        stream, handles = cm.Stream(0), []

        def allocate(size, theirs):
            handles.append(RmmStreams().from_rmm(theirs).__cuda_stream__()[1])
            return driver.get("cuMemAlloc", size)

        def deallocate(ptr, size, theirs):
            handles.append(RmmStreams().from_rmm(theirs).__cuda_stream__()[1])
            driver.call("cuMemFree", ptr)

        allocator = cm.adapt(rmm.mr.CallbackMemoryResource(allocate, deallocate))
        allocator.allocate(1 << 20, stream).close()
        allocator.trim_to(0)

        assert handles == [stream.handle] * 2, handles
    """)
