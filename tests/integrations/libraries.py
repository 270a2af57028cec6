"""Each library behind one face, installed for the length of a test.

`array(size, stream)` gives the library's own owner of the memory, and `address` its pointer. CuPy and RMM
need the CUDA runtime, which cannot run on the simulated driver, so there stand-ins call their hooks.
"""

import contextlib
import gc
import threading
from types import SimpleNamespace

import pytest

import cymempool as cm
from cymempool._core.out_of_memory import caches
from cymempool.integrations._blocks import PointerMap
from cymempool.integrations._cupy_hooks import Hooks
from cymempool.integrations.cupy import _watch_streams
from tests.integrations import rmm_hooks
from tests.support import driver, internals


class OwnedStream:
    """Destroyed when it is dropped, as CuPy's and RMM's are."""

    def __init__(self, handle=None):
        self.is_owned = handle is None
        self.handle = driver.create_stream() if handle is None else handle

    @property
    def ptr(self):
        return self.handle

    def __cuda_stream__(self):
        return 0, self.handle

    def __del__(self):
        if self.is_owned:
            driver.destroy_stream(self.handle)


class Library:
    new_stream = OwnedStream
    error = MemoryError

    def address(self, array):
        return array.ptr

    def uninstall(self):
        pass


class _CuPyStream:
    """Like those of CuPy 13, which have no `__cuda_stream__`."""

    def __init__(self, ptr, device_id=-1):
        self.ptr = self.handle = ptr
        self.device_id = device_id

    def begin_capture(self, capture):
        self.capture = capture.__enter__()

    def end_capture(self):
        vars(self).pop("capture").__exit__(None)


_CuPyStream.__module__ = "cupy.cuda.stream"


def _current_device():
    return driver.get("cuCtxGetDevice")


class CuPyHooks(Library):
    name = "cupy"
    limit = 0

    class error(MemoryError):
        pass

    class ExternalStream(_CuPyStream):
        __module__ = _CuPyStream.__module__

    class new_stream(_CuPyStream):
        __module__ = _CuPyStream.__module__

        def __init__(self, ptr=None, blocking=False):
            super().__init__(*((driver.create_stream(blocking=blocking), 0) if ptr is None else (ptr,)))

        def __del__(self):
            if self.ptr > driver.PER_THREAD:
                driver.destroy_stream(self.ptr)

    new_stream.null = new_stream(0)
    _watch_streams(new_stream, ExternalStream, _current_device)

    def __init__(self):
        current = self.current = threading.local()
        null = self.new_stream.null
        self.hooks = Hooks(
            SimpleNamespace(
                runtime=SimpleNamespace(getDevice=_current_device, CUDARuntimeError=RuntimeError),
                memory=SimpleNamespace(OutOfMemoryError=self.error),
                get_current_stream=lambda device: current.__dict__.pop("stream", None) or null,
                Stream=self.new_stream,
                ExternalStream=self.ExternalStream,
                UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner),
                MemoryPointer=lambda memory, offset: SimpleNamespace(ptr=memory.ptr, mem=memory),
                PinnedMemoryPointer=lambda memory, offset: memory,
            ),
            lambda: self.limit,
        )

    def array(self, size, stream=None):
        is_cupys = stream is None or isinstance(stream, _CuPyStream)
        self.current.stream = stream if is_cupys else self.ExternalStream(stream.handle)
        return self.hooks.malloc(size)

    def external_stream(self, handle):
        return self.ExternalStream(handle)


class CuPy(Library):
    name = "cupy"

    def __init__(self):
        from cymempool.integrations import cupy as integration

        self.cupy = pytest.importorskip("cupy")
        self.error = self.cupy.cuda.memory.OutOfMemoryError
        integration.install()

    def array(self, size, stream=None):
        cuda = self.cupy.cuda
        if stream is not None and not isinstance(stream, cuda.Stream | cuda.ExternalStream):
            stream = cuda.Stream.from_external(stream)
        with stream or cuda.Stream.null:
            return self.cupy.empty(size, "uint8")

    def address(self, array):
        return array.data.ptr

    def new_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        stream.handle = stream.ptr
        return stream

    def external_stream(self, handle):
        with pytest.deprecated_call():
            return self.cupy.cuda.ExternalStream(handle)

    def uninstall(self):
        from cymempool.integrations import cupy as integration

        self.cupy._default_memory_pool = self.cupy._default_memory_pool.earlier
        self.cupy._default_pinned_memory_pool = self.cupy._default_pinned_memory_pool.earlier
        self.cupy.cuda.set_allocator(self.cupy.get_default_memory_pool().malloc)
        self.cupy.cuda.set_pinned_memory_allocator(self.cupy.get_default_pinned_memory_pool().malloc)
        integration._hooks.cache_clear()


class RmmHooks(Library):
    name = "rmm"

    class Array:
        def __init__(self, blocks, size, stream):
            self.ptr = blocks.allocate(size, stream)
            self.free = lambda ptr=self.ptr: blocks.deallocate(ptr, size, stream)

        def __del__(self):
            if hasattr(self, "free"):
                self.free()

    def __init__(self):
        self.blocks = [PointerMap("rmm", device) for device in range(cm.device_count())]

    def array(self, size, stream=None):
        return self.Array(self.blocks[driver.get("cuCtxGetDevice")], size, stream or OwnedStream(0))


class RmmBridgeHooks(RmmHooks):
    def __init__(self):
        self.blocks = [rmm_hooks.Resource(device) for device in range(cm.device_count())]


class Rmm(Library):
    name = "rmm"

    def __init__(self):
        from cymempool.integrations import rmm as integration

        self.rmm = pytest.importorskip("rmm")
        integration.install()

    def array(self, size, stream=None):
        return self.rmm.DeviceBuffer(
            size=size, stream=self.rmm.pylibrmm.stream.Stream(stream or OwnedStream(0))
        )

    def uninstall(self):
        self.rmm.reinitialize(devices=list(range(cm.device_count())))


class CudaCore(Library):
    name = "cuda.core"

    def __init__(self):
        from cymempool.integrations import cuda_core as integration

        self.core = pytest.importorskip("cuda.core")
        self.error = pytest.importorskip("cuda.core._utils.cuda_utils").CUDAError
        self.original = self.core.Device.memory_resource
        integration.install()

    def array(self, size, stream=None):
        device = self.core.Device()
        device.set_current()
        return device.allocate(size, stream=device.create_stream(stream) if stream else device.default_stream)

    def address(self, array):
        return int(array.handle)

    def uninstall(self):
        self.core.Device.memory_resource = self.original


class Numba(Library):
    name = "numba"

    def __init__(self):
        from cymempool.integrations import numba as integration

        pytest.importorskip("numba_cuda")
        self.cuda = pytest.importorskip("numba.cuda")
        self.error = self.cuda.cudadrv.driver.CudaAPIError
        integration.install()

    def array(self, size, stream=None):
        return self.cuda.device_array(size, "uint8")

    def address(self, array):
        return array.__cuda_array_interface__["data"][0]

    def uninstall(self):
        numba = self.cuda.cudadrv.driver
        numba._memory_manager = None
        for device in numba.driver.devices.values():
            if context := device.primary_context:
                context.memory_manager = numba.NumbaCUDAMemoryManager(context=context)
                vars(context).pop("enable_peer_access", None)
                vars(device).pop("reset", None)


def release_what_is_held():
    driver.open_all_gates()
    for device in range(cm.device_count()):
        cm.clear_device_pool(device)
    gc.collect()
    for device in range(cm.device_count()):
        if driver.context_is_active(device):
            with driver.context(device):
                driver.call("cuCtxSynchronize")
            internals.wait_for_device(device)
    cm.Arena(cm.HOST).trim_to(0)  # Any trim finishes the deferred frees, and retires dropped pools.


@contextlib.contextmanager
def installed(kind):
    with driver.context(0):
        library = kind()
        try:
            yield library
        finally:
            library.uninstall()
            vars(library).clear()
            caches.clear()
            release_what_is_held()


def _param(kind, mark):
    return pytest.param(kind, marks=mark, id=kind.__name__)


CUPY = [_param(CuPyHooks, pytest.mark.simulated), _param(CuPy, pytest.mark.real)]
WITH_STREAMS = [
    *CUPY,
    _param(RmmHooks, pytest.mark.simulated),
    _param(RmmBridgeHooks, pytest.mark.simulated),
    _param(Rmm, pytest.mark.real),
    _param(CudaCore, pytest.mark.gpu),
]
NUMBA = [_param(Numba, pytest.mark.gpu)]
ALL = [*WITH_STREAMS, *NUMBA]


def each(kinds):
    return pytest.mark.parametrize("library", kinds, indirect=True)
