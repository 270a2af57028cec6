"""Other libraries' resources and C tables as allocators, in each role that an allocator can have."""

import ctypes
import weakref
from ctypes import POINTER, c_int, c_int32, c_size_t, c_uint32, c_void_p

import pytest

import cymempool as cm
from tests.support import driver

MIB = 1 << 20
NAME = b"cymempool.allocator"
ALLOCATE = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_size_t, c_void_p, POINTER(c_void_p))
DEALLOCATE = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_size_t, c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("device", c_int32),
        ("memory_type", c_int32),
        ("context", c_void_p),
        ("allocate", ALLOCATE),
        ("deallocate", DEALLOCATE),
        ("record_stream", c_void_p),
    )


def table_that_answers(status, address, freed, **fields):
    def allocate(context, size, alignment, stream, ptr):
        ptr[0] = address
        return status

    deallocate = DEALLOCATE(lambda context, ptr, size, alignment, stream: freed.append((ptr, size)) or 0)
    return Table(
        **{"version": 1, "device": -1, "allocate": ALLOCATE(allocate), "deallocate": deallocate} | fields
    )


def adapt_table(table, name=NAME):
    return cm.adapt(new_capsule(ctypes.addressof(table), name, None))


def rmm():
    return pytest.importorskip("rmm").mr


def cupy():
    return pytest.importorskip("cupy").cuda


def core():
    return pytest.importorskip("cuda.core")


def functions(stream_ordered):
    pool = cm.MemPool(0)
    return cm.CustomAllocator(
        lambda size, stream=cm.SYNC: pool.allocate_raw(size, stream),
        lambda ptr, size, stream=cm.SYNC: pool.deallocate_raw(ptr, stream),
        stream_ordered=stream_ordered,
    )


def core_pool(**options):
    return core().DeviceMemoryResource(core().Device(0), core().DeviceMemoryResourceOptions(**options))


def resource(name, make, memory_type="cuda"):
    real = name.startswith(("rmm", "cupy")) or memory_type != "cuda"
    return pytest.param((make, memory_type), id=name, marks=pytest.mark.real if real else pytest.mark.gpu)


@pytest.fixture
def context():
    with driver.context(0):
        yield


@pytest.fixture(
    params=[
        resource("functions", lambda: functions(False)),
        resource("ordered functions", lambda: functions(True)),
        resource("table", lambda: cm.MemPool(0).c_table()),
        resource("core pool", core_pool),
        resource("core pinned", lambda: core().LegacyPinnedMemoryResource(), "cuda-pinned"),
        resource("core managed", lambda: core().ManagedMemoryResource(), "cuda-managed"),
        resource("rmm cuda", lambda: rmm().CudaMemoryResource()),
        resource("rmm async", lambda: rmm().CudaAsyncMemoryResource()),
        resource("rmm pool", lambda: rmm().PoolMemoryResource(rmm().CudaMemoryResource(), 64 * MIB)),
        resource("rmm pinned", lambda: rmm().PinnedHostMemoryResource(), "cuda-pinned"),
        resource(
            "rmm managed",
            lambda: rmm().StatisticsResourceAdaptor(rmm().ManagedMemoryResource()),
            "cuda-managed",
        ),
        resource("cupy pool", lambda: cupy().MemoryPool()),
        resource("cupy async", lambda: cupy().MemoryAsyncPool()),
        resource("cupy managed", lambda: cupy().MemoryPool(cupy().malloc_managed), "cuda-managed"),
        resource("cupy pinned", lambda: cupy().PinnedMemoryPool(), "cuda-pinned"),
    ]
)
def allocator(request, context):
    make, memory_type = request.param
    allocator = cm.adapt(make())
    assert allocator.memory_type == memory_type
    return allocator


def holds_data(buffer):
    driver.fill(buffer.ptr, buffer.size, 7, driver.LEGACY)
    return driver.read(buffer.ptr, buffer.size, driver.LEGACY) == b"\7" * buffer.size


def test_as_a_devices_pool(allocator):
    cm.set_device_pool(allocator.device, allocator)

    with cm.ExecutionContext(cm.Stream.default(allocator.device)).allocate(5000, alignment=4096) as buffer:
        assert (buffer.allocator, buffer.ptr % 4096) == (allocator, 0)
        assert cm.memory_type_of(buffer.ptr) == allocator.memory_type
        assert holds_data(buffer)


def test_behind_a_tensor(allocator):
    tensor = cm.Tensor((30, 40), "uint8", allocator=allocator)
    assert holds_data(tensor.buffer)

    duplicate = tensor.copy()

    assert (duplicate.to_host() == 7).all()
    assert allocator.stats().used == 2 * 30 * 40


def test_as_an_arenas_upstream(allocator):
    arena = cm.Arena(upstream=allocator)
    buffers = [arena.allocate(5000) for _ in range(10)]
    assert all(map(holds_data, buffers))
    assert allocator.stats().live_count == 1

    buffers.clear()
    driver.synchronize(driver.LEGACY)
    arena.trim_to(0)

    assert allocator.stats().reserved == 0


def test_memory_freed_under_queued_work_is_not_written_by_its_next_owner(allocator):
    first, second = cm.Stream(0), cm.Stream(0)
    with driver.Pinned(4096) as seen:
        buffer = allocator.allocate(4096, first)
        driver.fill(buffer.ptr, 4096, 1, first)
        first.synchronize()
        driver.Gate(first).open_after(0.1)
        driver.copy(seen.ptr, buffer.ptr, 4096, first)
        buffer.close()
        with allocator.allocate(4096, second) as newer:
            driver.fill(newer.ptr, 4096, 2, second)
            second.synchronize()
            first.synchronize()

        assert seen.view == b"\1" * 4096


def limited_cupy_pool():
    pool = cupy().MemoryPool()
    pool.set_limit(32 * MIB)
    return pool, pool.used_bytes


def limited_rmm_resource():
    resource = rmm().LimitingResourceAdaptor(rmm().CudaAsyncMemoryResource(), 32 * MIB)
    return resource, resource.get_allocated_bytes


def limited_core_pool():
    if "pool-limit" not in cm.build_info.features:
        pytest.skip("the header lacks pool limits")
    pool = core_pool(max_size=32 * MIB)
    return pool, lambda: pool.attributes.used_mem_current


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        limited_core_pool,
        pytest.param(limited_rmm_resource, marks=pytest.mark.real),
        pytest.param(limited_cupy_pool, marks=pytest.mark.real),
    ],
)
def test_the_librarys_own_accounts_and_out_of_memory(make, context):
    resource, used = make()
    allocator = cm.adapt(resource)

    with pytest.raises(cm.OutOfMemoryError):
        allocator.allocate(64 * MIB)
    with allocator.allocate(MIB, cm.SYNC):
        assert used() == MIB
    driver.call("cuCtxSynchronize")

    assert used() == 0


@pytest.mark.real
def test_adopting_straight_from_rmm_but_not_from_cupy(context):
    resource, used = limited_rmm_resource()
    cm.adapt(resource).adopt(resource.allocate(MIB), MIB).close()
    assert used() == 0

    pool = cupy().MemoryPool()
    block = pool.malloc(512)
    with pytest.raises(ValueError):
        cm.adapt(pool).adopt(block.ptr, 512)


def test_table_of_an_allocator_keeps_it_alive():
    allocator = cm.adapt(cm.Arena(cm.HOST, limit="32MiB").c_table())

    assert (allocator.device, allocator.memory_type) == (cm.HOST, "host")
    assert allocator.allocate(100, alignment=8192).ptr % 8192 == 0
    with pytest.raises(cm.OutOfMemoryError):
        allocator.allocate(64 * MIB)


def test_table_is_let_go_with_its_allocator():
    arena = cm.Arena(cm.HOST)
    allocator, reference = cm.adapt(arena.c_table()), weakref.ref(arena)
    del arena
    allocator.allocate(100).close()
    assert reference() is not None

    del allocator

    assert reference() is None


@pytest.mark.parametrize(
    ("status", "address", "error", "message", "given_back"),
    [
        (0, None, cm.OutOfMemoryError, "cannot allocate", []),
        (-1, None, cm.OutOfMemoryError, "cannot allocate", []),
        (0, 4100, ValueError, "not aligned", [(4100, 100)]),
        (700, None, cm.CudaError, "ILLEGAL_ADDRESS", []),
        (-4, None, ValueError, "closed", []),
        (-6, None, cm.Error, "status -6", []),
    ],
)
def test_table_that_fails(status, address, error, message, given_back):
    freed = []
    table = table_that_answers(status, address, freed)

    with pytest.raises(error, match=message):
        adapt_table(table).allocate(100)

    assert freed == given_back


@pytest.mark.parametrize(
    ("fields", "name", "error", "message"),
    [
        ({}, b"dltensor", TypeError, "cymempool.allocator"),
        ({"version": 0}, NAME, cm.UnsupportedError, "version 0"),
        ({"memory_type": 9}, NAME, ValueError, "memory type 9"),
        ({"memory_type": 1}, NAME, ValueError, "needs a device"),
        ({"deallocate": DEALLOCATE()}, NAME, ValueError, "lacks"),
    ],
)
def test_table_that_is_refused(fields, name, error, message):
    with pytest.raises(error, match=message):
        adapt_table(table_that_answers(0, 4096, [], **fields), name)


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"cannot adapt dict.*CustomAllocator"):
        cm.adapt({})
