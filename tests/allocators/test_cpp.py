"""cymempool.hpp, through the example: compiled wherever there is nvcc, and run on a real GPU."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import cymempool as cm
from cymempool._driver.device import device_capacity
from cymempool._driver.features import usable_features
from tests.support import driver

EXAMPLE = Path(__file__).parents[2] / "examples" / "thrust_pool.py"
pytestmark = [pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"), pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    example.library = example.build(tmp_path_factory.mktemp("example"), "sm_75")  # Newer GPUs take its PTX.
    return example


def test_example_compiles_and_its_tables_can_be_read(example):
    for table in (example.library.table_of_resource(), example.library.table_of_thrust_allocator()):
        if driver.available():
            allocator = example.allocator_of(table)
            assert (allocator.device, allocator.memory_type) == (0, "cuda")
        else:
            with pytest.raises(cm.NoDeviceError):
                example.allocator_of(table)


@pytest.mark.real
@pytest.mark.parametrize("kind", [cm.Arena, cm.MemPool])
def test_thrust_and_libcudacxx_on_a_pool(example, kind):
    if kind is cm.MemPool and "pool-limit" not in usable_features():
        pytest.skip("the header or the driver lacks pool-limit")
    pool, stream = kind(0, limit="64MiB"), cm.Stream(0)
    capsule = pool.c_table()
    table = example.table_in(capsule)

    assert example.library.sum_of_sevens(table, 1_000_000) == 7_000_000
    assert pool.stats().peak_used > 8_000_000  # the vector, and a temporary
    assert example.library.sum_of_sevens(table, 100_000_000) == -1
    assert example.library.round_trip(table, stream.handle, 42) == 42
    assert pool.stats().live_count == 0


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "pooled"), [("table_of_resource", True), ("table_of_thrust_allocator", False)]
)
def test_cpp_allocators_under_cymempool(example, name, pooled):
    allocator, stream = example.allocator_of(getattr(example.library, name)()), cm.Stream(0)

    for order in (stream, cm.SYNC):
        with allocator.allocate(4096, order) as buffer:
            driver.fill(buffer.ptr, 4096, 3, stream)
            assert driver.read(buffer.ptr, 4096, stream) == b"\3" * 4096
            assert bool(driver.owning_pool(buffer.ptr)) == pooled
    with pytest.raises(cm.OutOfMemoryError):
        allocator.allocate(device_capacity(0) - (1 << 20))
