"""GPU work for tests, on the real driver or the simulated one, with ctypes and nothing of cymempool.

A stream is an integer handle or an object with `.handle`. `device` says whose default stream `LEGACY` and
`PER_THREAD` are; any other stream knows its own context. Except for `call`, `status` and `get`, everything
here works on a thread with no context, leaves the current one as it was, and does not disturb a capture on
another stream.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64
from typing import Any, Protocol

LEGACY = 1
PER_THREAD = 2
CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}
POOL_ATTRIBUTES = {
    "reuse_follow_event_dependencies": 1,
    "reuse_allow_opportunistic": 2,
    "reuse_allow_internal_dependencies": 3,
    "release_threshold": 4,
    "reserved_mem_current": 5,
    "reserved_mem_high": 6,
    "used_mem_current": 7,
    "used_mem_high": 8,
}

# On a real GPU streams share a few hardware queues, and a gate holds up every stream in its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

_INVALID_VALUE = 1
_NOT_READY = 600
_SCRATCH_SIZE = 1 << 20
# Functions whose plain symbol is an obsolete variant.
_V2 = frozenset(
    """cuCtxCreate cuCtxDestroy cuCtxPopCurrent cuCtxPushCurrent cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxReset cuDeviceTotalMem cuEventDestroy cuGetProcAddress cuMemAlloc cuMemAllocHost
    cuMemFree cuMemGetAddressRange cuMemGetInfo cuMemHostGetDevicePointer cuMemcpyDtoH cuMemcpyDtoHAsync
    cuMemcpyDtoDAsync cuMemcpyHtoD cuMemcpyHtoDAsync cuStreamBeginCapture cuStreamDestroy
    cuStreamGetCaptureInfo cuStreamWaitValue32 cuStreamWriteValue32""".split()
)


class _HasHandle(Protocol):
    @property
    def handle(self) -> int: ...


StreamLike = int | _HasHandle


class DriverError(Exception):
    """A driver call failed with `code`, whose `name` is like CUDA_ERROR_INVALID_VALUE."""

    def __init__(self, function: str, code: int) -> None:
        super().__init__(function, code)
        self.code = code
        self.name = error_name(code)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.name}"


@functools.cache
def library() -> ctypes.CDLL:
    """The driver itself. Calls made straight on it are seen by the simulation's controls."""
    return ctypes.CDLL("libcuda.so.1")


def status(name: str, *arguments: Any) -> int:
    """Call a driver function as the thread stands, and return its code. Integers go as 64 bits."""
    if name != "cuInit":
        _start()
    return _invoke(name, *arguments)


def call(name: str, *arguments: Any) -> None:
    """Like `status`, but raise `DriverError` on failure."""
    check(name, status(name, *arguments))


def get(name: str, *arguments: Any) -> int:
    """Like `call`, for a function whose first parameter receives an integer or a handle: return that."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def check(name: str, code: int) -> None:
    """Raise `DriverError` unless `code` means success."""
    if code:
        raise DriverError(name, code)


def error_name(code: int) -> str:
    """The driver's name for a code."""
    name = c_char_p()
    _invoke("cuGetErrorName", code, byref(name))
    return name.value.decode() if name.value else f"error {code}"


def available() -> bool:
    """Whether there is a driver with a device."""
    return device_count() > 0


def device_count() -> int:
    """The number of devices; 0 with no driver."""
    try:
        return get("cuDeviceGetCount") if _start() == 0 else 0
    except OSError:
        return 0


def version() -> int:
    """The driver's version, like 13000."""
    return get("cuDriverGetVersion")


@functools.cache
def primary_context(device: int = 0) -> int:
    """The device's primary context, which stays retained."""
    return get("cuDevicePrimaryCtxRetain", device)


def context(device: int = 0) -> contextlib.AbstractContextManager[int]:
    """Make the device's primary context current for a while."""
    return _pushed(primary_context(device))


def current_context() -> int:
    """This thread's context, or 0."""
    return get("cuCtxGetCurrent")


def context_is_active(device: int = 0) -> bool:
    """Whether anyone has made the device's primary context. Asking does not make it."""
    flags, active = c_int(), c_int()
    call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
    return bool(active.value)


@contextlib.contextmanager
def capture_mode(mode: str) -> Iterator[None]:
    """Set this thread's capture mode for a while."""
    swapped = c_int(CAPTURE_MODES[mode])
    call("cuThreadExchangeStreamCaptureMode", byref(swapped))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(swapped))


@contextlib.contextmanager
def on(stream: StreamLike, device: int = 0) -> Iterator[int]:
    """Give the stream's handle, with its context current and the thread in relaxed capture mode."""
    handle = _handle(stream)
    with capture_mode("relaxed"):
        owner = c_uint64()
        if handle > PER_THREAD:
            call("cuStreamGetCtx", handle, byref(owner))
        with _pushed(owner.value or primary_context(device)):
            yield handle


def create_stream(device: int = 0, blocking: bool = False) -> int:
    """A new stream. A blocking one is ordered with the legacy stream."""
    with on(LEGACY, device):
        return get("cuStreamCreate", 0 if blocking else 1)


def destroy_stream(stream: StreamLike) -> None:
    """Destroy a stream, without waiting for its work."""
    call("cuStreamDestroy", _handle(stream))


def synchronize(stream: StreamLike, device: int = 0) -> None:
    """Wait for the stream's work."""
    with on(stream, device) as handle:
        call("cuStreamSynchronize", handle)


def is_idle(stream: StreamLike, device: int = 0) -> bool:
    """Whether the stream's work is done."""
    with on(stream, device) as handle:
        code = status("cuStreamQuery", handle)
    if code != _NOT_READY:
        check("cuStreamQuery", code)
    return code == 0


def wait(stream: StreamLike, on_stream: StreamLike, device: int = 0) -> None:
    """Make later work on `stream` wait for the work that is now on `on_stream`."""
    with on(on_stream, device) as earlier:
        event = get("cuEventCreate", 2)  # No timing.
        try:
            call("cuEventRecord", event, earlier)
            with on(stream, device) as later:
                call("cuStreamWaitEvent", later, event, 0)
        finally:
            call("cuEventDestroy", event)


def fill(ptr: int, size: int, byte: int, stream: StreamLike, device: int = 0) -> None:
    """Queue a fill."""
    with on(stream, device) as handle:
        call("cuMemsetD8Async", ptr, byte, size, handle)


def copy(dst: int, src: int, size: int, stream: StreamLike, device: int = 0) -> None:
    """Queue a copy."""
    with on(stream, device) as handle:
        call("cuMemcpyAsync", dst, src, size, handle)


def delay(stream: StreamLike, seconds: float, device: int = 0) -> None:
    """Queue slow work that needs no Python. Delays run one at a time, across all streams."""
    with on(stream, device) as handle:
        call("cuLaunchHostFunc", handle, _libc().usleep, round(seconds * 1e6))


def read(ptr: int, size: int, stream: StreamLike, device: int = 0) -> bytes:
    """The bytes at `ptr`, in stream order. Waits for that stream only."""
    parts = []
    with on(stream, device) as handle, _scratch.borrow() as scratch:
        for offset in range(0, size or 1, _SCRATCH_SIZE):
            length = min(_SCRATCH_SIZE, size - offset)
            if length:
                call("cuMemcpyAsync", scratch, ptr + offset, length, handle)
            call("cuStreamSynchronize", handle)
            parts.append(ctypes.string_at(scratch, length))
    return b"".join(parts)


def free_memory(device: int = 0) -> int:
    """The device's free bytes."""
    with on(LEGACY, device):
        return get("cuMemGetInfo", byref(c_uint64()))


def owning_pool(ptr: int) -> int:
    """The driver pool that `ptr` came from, or 0."""
    return _pointer_attribute(ptr, 17)


def is_mapped(ptr: int) -> bool:
    """Whether the driver has memory at `ptr`."""
    return bool(_pointer_attribute(ptr, 13))


def pool_attribute(handle: int, name: str) -> int:
    """A driver pool's attribute, by a name like "used_mem_current"."""
    value = c_uint64()
    with capture_mode("relaxed"):
        call("cuMemPoolGetAttribute", handle, POOL_ATTRIBUTES[name.lower()], byref(value))
    return value.value


class Pinned:
    """Zeroed page-locked memory, at `ptr` and as the bytes of `view`. Closing it waits for the device."""

    def __init__(self, size: int, device: int = 0) -> None:
        with on(LEGACY, device):
            self.ptr = _allocate_pinned(size)
        self.size = size
        self.view = memoryview((ctypes.c_ubyte * size).from_address(self.ptr)).cast("B")
        self._device = device

    def close(self) -> None:
        """Free the memory."""
        if self.ptr:
            self.view.release()
            with on(LEGACY, self._device):
                call("cuMemFreeHost", self.ptr)
            self.ptr = 0

    def __enter__(self) -> "Pinned":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Gate:
    """Holds a stream from now until `open`. Opening makes no driver call."""

    def __init__(self, stream: StreamLike, device: int = 0) -> None:
        self._timers: list[threading.Timer] = []
        with on(stream, device) as handle:
            _scratch.prepare()
            # A word only counts up, so the next gate can use it before this stream has seen it change.
            word = c_uint32.from_address(_words.take())
            call("cuStreamWaitValue32", handle, ctypes.addressof(word), word.value + 1, 0)
        _closed_gates[self] = word

    @property
    def is_open(self) -> bool:
        """Whether it has been opened."""
        return self not in _closed_gates

    def open(self) -> None:
        """Let the stream go on. Opening again does nothing."""
        word = _closed_gates.pop(self, None)
        if word is not None:
            word.value += 1
            _words.give_back(ctypes.addressof(word))
        for timer in self._timers:
            timer.cancel()

    def open_after(self, seconds: float) -> "Gate":
        """Open from another thread after that long, unless it is open by then."""
        timer = threading.Timer(seconds, self.open)
        timer.daemon = True
        self._timers.append(timer)
        timer.start()
        return self

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *exception: object) -> None:
        self.open()


def open_all_gates() -> None:
    """Open every gate that is still closed."""
    for gate in _closed_gates.copy():
        gate.open()


class Capture:
    """Captures the stream's work inside a `with` block, which raises if the capture was invalidated."""

    def __init__(self, stream: StreamLike, mode: str = "global", device: int = 0) -> None:
        self.graph = 0
        self.executable = 0
        self._stream = stream
        self._mode = CAPTURE_MODES[mode]
        self._device = device

    def __enter__(self) -> "Capture":
        with on(self._stream, self._device) as handle:
            call("cuStreamBeginCapture", handle, self._mode)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        graph = c_uint64()
        # The stream is not asked for its context: nothing may stand between a broken capture and its end.
        handle = _handle(self._stream)
        with context(self._device) if handle <= PER_THREAD else contextlib.nullcontext():
            code = status("cuStreamEndCapture", handle, byref(graph))
        self.graph = 0 if code else graph.value
        if failure:
            self.destroy()
            return
        check("cuStreamEndCapture", code)
        with on(self._stream, self._device):
            self.executable = get("cuGraphInstantiateWithFlags", self.graph, 0)

    def launch(self, stream: StreamLike | None = None) -> None:
        """Queue the captured work, by default on the stream that it was captured on."""
        with on(self._stream if stream is None else stream, self._device) as handle:
            call("cuGraphLaunch", self.executable, handle)

    def destroy_graph(self) -> None:
        """Destroy the graph. The executable can still be launched."""
        graph, self.graph = self.graph, 0
        if graph:
            with capture_mode("relaxed"):
                call("cuGraphDestroy", graph)

    def destroy_executable(self) -> None:
        """Destroy the executable. Launches in flight still finish."""
        executable, self.executable = self.executable, 0
        if executable:
            with capture_mode("relaxed"):
                call("cuGraphExecDestroy", executable)

    def destroy(self) -> None:
        """Destroy both."""
        self.destroy_executable()
        self.destroy_graph()


class _Slots:
    """Pieces of pinned memory that are reused and never freed, since freeing would wait for the device.

    They come in batches, so the driver is rarely asked while a gate is closed. A context must be current.
    """

    def __init__(self, size: int, batch: int) -> None:
        self._size = size
        self._batch = batch
        self._free: list[int] = []

    def prepare(self) -> None:
        self.give_back(self.take())

    def take(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            # Owned by a primary context, because any other may be destroyed.
            with context(get("cuCtxGetDevice")):
                first = _allocate_pinned(self._size * self._batch)
            self._free.extend(first + self._size * index for index in range(1, self._batch))
            return first

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[int]:
        slot = self.take()
        yield slot
        self.give_back(slot)  # Not after an error: a copy into it may still be queued.


_scratch = _Slots(_SCRATCH_SIZE, batch=12)
_words = _Slots(64, batch=1024)
_closed_gates: dict[Gate, c_uint32] = {}


def _invoke(name: str, *arguments: Any) -> int:
    function = getattr(library(), f"{name}_v2" if name in _V2 else name)
    values = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
    if unobserved := _unobserved():
        return unobserved(function, *values, *[None] * (8 - len(values)))
    return function(*values)


@functools.cache
def _unobserved() -> Any:
    return getattr(library(), "simCallUnobserved", None)


@functools.cache
def _start() -> int:
    return _invoke("cuInit", 0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextlib.contextmanager
def _pushed(handle: int) -> Iterator[int]:
    call("cuCtxPushCurrent", handle)
    try:
        yield handle
    finally:
        get("cuCtxPopCurrent")


def _handle(stream: StreamLike) -> int:
    return stream if isinstance(stream, int) else int(stream.handle)


def _allocate_pinned(size: int) -> int:
    ptr = get("cuMemHostAlloc", size, 3)  # Portable, and mapped for devices.
    ctypes.memset(ptr, 0, size)
    return ptr


def _pointer_attribute(ptr: int, attribute: int) -> int:
    value = c_uint64()
    code = status("cuPointerGetAttribute", byref(value), attribute, ptr)
    if code == _INVALID_VALUE:
        return 0
    check("cuPointerGetAttribute", code)
    return value.value
