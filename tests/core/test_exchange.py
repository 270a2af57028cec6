"""DLPack, the CUDA array interface and the buffer protocol, with NumPy and with ourselves."""

import array
import ctypes
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import cymempool as cm
from tests.execution.routes import held
from tests.support import driver
from tests.support.memory import pinned_arena

EXPORTS = {"dlpack": np.from_dlpack, "buffer": memoryview, "numpy": np.asarray}
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


class Unversioned:
    """A producer from before DLPack 1."""

    def __init__(self, source):
        self.__dlpack_device__ = source.__dlpack_device__
        self.__dlpack__ = lambda stream=None: source.__dlpack__(stream=stream)


def only_interface(source):
    return SimpleNamespace(__cuda_array_interface__=source.__cuda_array_interface__, source=source)


def zeroed(stream, allocator=None):
    tensor = cm.Tensor(256, "uint8", allocator=allocator or cm.Arena(0), stream=stream)
    driver.fill(tensor.buffer.ptr, 256, 0, stream)
    stream.synchronize()
    return tensor


@pytest.mark.parametrize("dtype", DTYPES.split())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("way_in", [lambda x: x, Unversioned, memoryview], ids=["v1", "old", "buffer"])
def test_numpy_round_trip_is_zero_copy(dtype, shape, way_in):
    source = np.ones(shape, dtype)
    tensor = cm.Tensor.from_dlpack(way_in(source))
    assert (tensor.shape, tensor.dtype) == (shape, dtype)
    for back in (np.from_dlpack(tensor), np.from_dlpack(Unversioned(tensor)), np.asarray(memoryview(tensor))):
        np.testing.assert_array_equal(back, source, strict=True)
        assert back.size == 0 or back.ctypes.data == source.ctypes.data


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("whole", [True, False], ids=["tensor", "buffer"])
def test_a_view_keeps_the_memory_through_close(export, whole):
    arena = cm.Arena(cm.HOST)
    tensor = cm.Tensor(64, "uint8", allocator=arena)
    view = EXPORTS[export](tensor if whole else tensor.buffer)
    view[3] = 7
    tensor.buffer.close()
    assert (tensor.buffer.closed, tensor.buffer.ptr, arena.stats().used, view[3]) == (True, 0, 64, 7)
    with pytest.raises(ValueError, match="closed"):
        tensor.__dlpack__()
    del view
    assert arena.stats().used == 0


@pytest.mark.parametrize(("version", "name"), [(None, "dltensor"), ((1, 3), "dltensor_versioned")])
def test_a_capsule_is_consumed_once_or_frees_itself(version, name):
    arena = cm.Arena(cm.HOST)
    unused, used = (arena.allocate(8).__dlpack__(max_version=version) for _ in range(2))
    assert f'"{name}"' in repr(unused)
    tensor = cm.Tensor.from_dlpack(used)
    with pytest.raises(ValueError, match="already been consumed"):
        cm.Tensor.from_dlpack(used)
    del unused, used
    assert arena.stats().live_count == 1
    del tensor
    assert arena.stats().live_count == 0


def test_the_deleter_runs_on_any_thread_without_the_gil():
    arena = cm.Arena(cm.HOST)
    capsule = arena.allocate(8).__dlpack__(max_version=(1, 0))
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    managed = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    rename(("PyCapsule_SetName", ctypes.pythonapi))(capsule, None)
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ctypes.c_void_p.from_address(managed + 16).value)
    thread = threading.Thread(target=deleter, args=[managed])
    thread.start()
    thread.join()
    assert arena.stats().live_count == 0


def test_an_import_keeps_its_producer_until_the_last_view_goes():
    source = np.arange(4)
    alive = weakref.ref(source)
    tensor = cm.Tensor.from_dlpack(source)
    view = np.from_dlpack(tensor)
    tensor.buffer.close()
    del source
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy predates DLPack 1")
def test_read_only_memory_stays_read_only():
    tensor = cm.Tensor.from_dlpack(b"abcd")
    assert memoryview(tensor).readonly
    assert not np.from_dlpack(cm.Tensor.from_dlpack(tensor)).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    with pytest.raises(ValueError, match="read-only"):
        cm.ops.copy_into(tensor, tensor)


def test_copy_is_honoured_or_refused():
    tensor = cm.Tensor.from_dlpack(array.array("i", [1, 2]))
    twin = cm.Tensor.from_dlpack(tensor.__dlpack__(copy=True))
    assert (twin.buffer.ptr != tensor.buffer.ptr, twin.to_host().tolist()) == (True, [1, 2])
    with pytest.raises(BufferError, match="in place"):
        tensor.buffer.__dlpack__(copy=True)


def test_bfloat16_keeps_its_name_through_dlpack():
    tensor = cm.Tensor(4, "bfloat16", stream=cm.Stream(cm.HOST))
    assert cm.Tensor.from_dlpack(tensor).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: cm.Tensor.from_dlpack(np.ones((3, 4)).T), BufferError, "contiguous"),
        (lambda: cm.Tensor.from_dlpack(memoryview(b"abcd")[::2]), BufferError, "contiguous"),
        (lambda: cm.Tensor.from_dlpack([1, 2]), TypeError, "list has no __dlpack__"),
        (lambda: cm.Tensor(2, ">i4", stream=cm.Stream(cm.HOST)).__dlpack__(), BufferError, "no type"),
        (lambda: cm.Arena(cm.HOST).allocate(8).__dlpack__(dl_device=(2, 0)), BufferError, "cannot go"),
        (lambda: cm.Arena(cm.HOST).allocate(8).__cuda_array_interface__, AttributeError, "host memory"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.gpu
class TestOnADevice:
    def test_the_cpu_gets_a_copy_or_an_error(self):
        tensor = zeroed(cm.Stream(0))
        assert tensor.__dlpack_device__() == tensor.buffer.__dlpack_device__() == (2, 0)
        assert cm.Tensor.from_dlpack(tensor.__dlpack__(dl_device=(1, 0))).buffer.device == cm.HOST
        for attempt in (
            lambda: memoryview(tensor),
            lambda: memoryview(tensor.buffer),
            lambda: tensor.__dlpack__(dl_device=(1, 0), copy=False),
        ):
            with pytest.raises(BufferError):
                attempt()
        with pytest.raises(TypeError, match="to_host"):
            np.asarray(tensor)

    @pytest.mark.parametrize(
        "way", [lambda x: x, Unversioned, only_interface], ids=["v1", "old", "interface"]
    )
    @pytest.mark.parametrize("whole", [True, False], ids=["tensor", "buffer"])
    @pytest.mark.parametrize("consumer", ["own", "legacy", "SYNC"])
    def test_the_consumer_waits_for_a_slow_producer(self, way, whole, consumer):
        producer = cm.Stream(0)
        source = zeroed(producer)
        stream = {"own": cm.Stream(0), "legacy": None, "SYNC": cm.SYNC}[consumer]
        driver.Gate(producer).open_after(0.03)
        driver.fill(source.buffer.ptr, 256, 1, producer)
        view = cm.Tensor.from_dlpack(way(source if whole else source.buffer), stream=stream)
        assert (view.buffer.ptr, view.buffer.device) == (source.buffer.ptr, 0)
        assert set(view.to_host()) == {1}

    @pytest.mark.parametrize("export", EXPORTS)
    def test_the_cpu_waits_for_pinned_memorys_stream(self, export):
        stream = cm.Stream(0)
        tensor = zeroed(stream, pinned_arena())
        driver.Gate(stream).open_after(0.03)
        driver.fill(tensor.buffer.ptr, 256, 1, stream)
        assert bytes(EXPORTS[export](tensor)) == b"\1" * 256

    def test_minus_one_asks_for_no_ordering(self):
        source = zeroed(cm.Stream(0))
        with held(source.buffer.stream):
            source.__dlpack__(stream=-1)
            assert driver.is_idle(driver.LEGACY)

    @pytest.mark.parametrize("kind", ["own", "legacy", "raw", "raw, destroyed before the free"])
    def test_the_consumers_stream_is_recorded(self, kind):
        arena, producer, own = cm.Arena(0), cm.Stream(0), cm.Stream(0)
        source, target = zeroed(producer, arena), zeroed(producer, arena)
        driver.fill(source.buffer.ptr, 256, 1, producer)
        handle = {"own": own.handle, "legacy": driver.LEGACY}.get(kind) or driver.create_stream()
        capsule = source.__dlpack__(stream=handle)
        with held(handle):
            driver.copy(target.buffer.ptr, source.buffer.ptr, 256, handle)
            driver.wait(own, handle)
            del capsule
            if "destroyed" in kind:
                driver.destroy_stream(handle)
            del source
            zeroed(producer, arena)
        own.synchronize()
        assert set(target.to_host()) == {1}
        if kind == "raw":
            driver.destroy_stream(handle)

    def test_the_array_interface(self):
        arena, stream = cm.Arena(0), cm.Stream(0)
        tensor = cm.Tensor((2, 3), "int16", allocator=arena, stream=stream)
        assert tensor.__cuda_array_interface__ == {
            "version": 3,
            "shape": (2, 3),
            "typestr": "<i2",
            "strides": None,
            "data": (tensor.buffer.ptr, False),
            "stream": stream.handle,
        }
        assert arena.allocate(0).__cuda_array_interface__["data"] == (0, False)
        assert [arena.allocate(8, s).__cuda_array_interface__["stream"] for s in (None, cm.SYNC)] == [1, None]
        tensor.buffer.close()
        assert arena.stats().used == 12
        del tensor
        assert arena.stats().used == 0

    def test_an_export_spares_a_capture(self):
        producer, captured = cm.Stream(0), cm.Stream(0)
        source = zeroed(producer)
        with driver.Capture(captured) as capture:
            copy = cm.Tensor.from_dlpack(source, stream=captured).copy()
            with pytest.raises(cm.Error, match="capture"):
                copy.__dlpack__()
        capture.launch()
        assert set(copy.to_host()) == {0}
        capture.destroy()
