"""NVIDIA's own bindings, the tests' independent oracle, work on either driver."""

import importlib.util

import pytest

from tests.simdriver.calls import output_of
from tests.support import driver

pytestmark = pytest.mark.gpu


def test_cuda_bindings_and_cuda_core_allocate_and_copy():
    if not importlib.util.find_spec("cuda.core"):
        pytest.skip("needs cuda.core")
    if driver.version() < 13000:
        pytest.skip("cuda.core needs a driver of its own major version")
    # In a process of its own, because cuda.core keeps a context current and changes the default pool.
    script = """
        from cuda.bindings import driver as cuda
        from cuda.core import Device, DeviceMemoryResource, DeviceMemoryResourceOptions

        device = Device(0)
        device.set_current()
        stream = device.create_stream()
        resource = DeviceMemoryResource(device, DeviceMemoryResourceOptions(max_size=CHUNK))
        source = resource.allocate(100, stream=stream)
        target = device.memory_resource.allocate(100, stream=stream)
        cuda.cuMemsetD8Async(int(source.handle), 3, 100, stream.handle)
        source.copy_to(target, stream=stream)
        stream.record().sync()
        print(driver.read(int(target.handle), 2, stream).hex(), resource.attributes.used_mem_current)
        print(driver.owning_pool(int(source.handle)) == int(resource.handle))
        source.close()
        target.close()
        stream.sync()
        print(resource.attributes.used_mem_current)
    """
    assert output_of(script) == ["0303", "100", "True", "0"]
