"""Streams: our own, the default ones, and other libraries'."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from cymempool._base.status cimport OK, Status
from cymempool._driver cimport cuda
from cymempool._driver.device cimport HOST, Scope, check_device, enter_device, leave_device, open_device
from cymempool._driver.loader cimport check, start
from cymempool._streams.fence cimport synchronize
from cymempool._streams.lookup cimport create_stream, timeline_meant, timeline_of_handle
from cymempool._streams.polling cimport is_main_thread, poll
from cymempool._streams.timeline cimport immediate, legacy_timeline, release, retain

from cymempool._base.errors import Error, device_mismatch
from cymempool._base.sizes import as_integer


cdef double SPIN_SECONDS = 0.002  # after this long, the time that a nap may add hardly shows
cdef double INTERRUPT_SECONDS = 0.02  # how often a wait looks for Ctrl-C
cdef int NAP_MICROSECONDS = 50


@cython.final
@cython.no_gc
cdef class Stream:
    """A queue of work on a device.

    `Stream(device)` creates a non-blocking CUDA stream. `Stream(HOST)` needs no GPU and runs its
    work at once.
    """

    def __cinit__(self):
        self.timeline = &immediate

    def __init__(self, device=None):
        cdef int ordinal = open_device(device)
        if self.timeline != &immediate or self is no_stream or self is defaults.get(HOST):
            raise TypeError("a Stream cannot be initialised twice")
        if ordinal != HOST:
            check(create_stream(ordinal, &self.timeline))

    def __dealloc__(self):
        release(self.timeline)

    @staticmethod
    def default(device=None):
        """The legacy default stream of a device, or the host stream."""
        return default_stream(open_device(device))

    @staticmethod
    def from_handle(handle, *, device=None):
        """Borrow a `CUstream`, which must outlive the buffers that use it.

        `device` says whose default stream the handles 0, 1 and 2 mean, and is checked for the others.
        """
        cdef int ordinal = HOST if device is None else check_device(device)
        if device is not None and ordinal == HOST:
            raise ValueError("the host stream has no handle; use Stream(HOST)")
        cdef Stream stream = borrow(handle, ordinal, None)
        if device is not None and stream.timeline.device != ordinal:
            raise device_mismatch("stream", stream.timeline.device, "device argument", ordinal)
        return stream

    @property
    def handle(self):
        """The `CUstream` as an integer: 1 for a legacy default stream, 0 for the host stream."""
        return <size_t>self.timeline.handle

    @property
    def device(self):
        """The ordinal of the stream's device, or HOST."""
        return self.timeline.device

    def synchronize(self):
        """Wait until the work queued so far has finished. Ctrl-C ends the wait."""
        cdef int device = self.timeline.device
        if device == HOST:
            return
        if is_capturing(self):
            raise Error("waiting for this stream would invalidate a graph capture; end the capture first")
        if is_main_thread() and not poll(device, self.timeline.handle, True, SPIN_SECONDS, 0):
            self.record().synchronize()  # other threads may never leave the stream idle
            if not poll(device, self.timeline.handle, True, 0, 0):
                return
        block_until_done(self)  # even on an idle stream: it tells the allocators that its frees have finished

    def record(self):
        """Return an `Event` that passes when the work queued so far has finished."""
        return record_event(self.timeline.device, self.timeline.handle)

    def wait(self, stream_or_event):
        """Make later work on this stream wait for an event, or for another stream's work so far."""
        cdef Event event = (
            stream_or_event
            if isinstance(stream_or_event, Event)
            else as_stream(stream_or_event, self.timeline.device).record()
        )
        if self.timeline.device == HOST or event._handle == NULL:
            return event.synchronize()
        cdef Scope scope
        check(enter_device(self.timeline.device, &scope))
        cdef Status status
        with nogil:  # it can wait for room in the stream's queue
            status = cuda.cuStreamWaitEvent(self.timeline.handle, event._handle, 0)
        leave_device(&scope)
        check(status)

    def __cuda_stream__(self):
        """The CUDA stream protocol: (version, handle)."""
        if self.timeline.device == HOST:
            raise TypeError(f"{self!r} is not a CUDA stream")
        return 0, self.handle

    def __eq__(self, other):
        if type(other) is not Stream:
            return NotImplemented
        if self is no_stream or other is no_stream:
            return self is other
        return (self.handle, self.device) == (other.handle, other.device)

    def __hash__(self):
        return hash((self.handle, self.device))

    def __repr__(self):
        if self.timeline.device == HOST:
            return "SYNC" if self is no_stream else "Stream(HOST)"
        return f"<Stream {self.handle:#x} on device {self.device}>"


def to_stream(stream, int device) -> Stream:
    """Convert a stream argument. `device` says whose default stream a foreign 0, 1 or 2 is."""
    return as_stream(stream, device)


def is_capturing(Stream stream not None) -> bool:
    """Whether work queued on the stream would join, or invalidate, a graph capture."""
    if stream.timeline.device == HOST:
        return False
    cdef Scope scope
    cdef cuda.CUstreamCaptureStatus state = cuda.CU_STREAM_CAPTURE_STATUS_NONE
    check(enter_device(stream.timeline.device, &scope))
    cdef Status status = cuda.cuStreamIsCapturing(stream.timeline.handle, &state)
    leave_device(&scope)
    if cuda.result_of(status) == cuda.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    check(status)
    return state != cuda.CU_STREAM_CAPTURE_STATUS_NONE


cdef dict defaults = {}
no_stream = Stream.__new__(Stream)
SYNC = no_stream


cdef Stream stream_of_timeline(Timeline* timeline, owner):
    cdef Stream stream = Stream.__new__(Stream)
    stream.timeline = retain(timeline)
    stream._owner = owner
    return stream


cdef Stream default_stream(int device):
    """The default stream of an opened device."""
    stream = defaults.get(device)
    if stream is None:
        stream = stream_of_timeline(&immediate if device == HOST else legacy_timeline(device), None)
        stream = defaults.setdefault(device, stream)
    return <Stream>stream


cdef Stream borrow(handle, int device, owner):
    handle = as_integer(handle, "a stream handle")
    if not (0 <= handle <= 2 or 4096 <= handle < 2**63):
        raise ValueError(f"{handle} cannot be a stream handle")
    start()
    if handle <= 2:  # every device has these, so ask as PyTorch and CuPy name it
        ordinal = getattr(owner, "device_index", getattr(owner, "device_id", None))
        device = check_device(ordinal) if type(ordinal) is int and ordinal >= 0 else device
    cdef Timeline* timeline = NULL
    cdef Stream stream = Stream.__new__(Stream)
    check(timeline_of_handle(<cuda.CUstream><size_t>handle, device, &timeline))
    stream.timeline = timeline
    stream._owner = owner
    return stream


cdef Stream wrap_foreign(stream, int device):
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        return borrow(protocol()[1], device, stream)
    is_cupys = type(stream).__module__.startswith("cupy.")  # CuPy 13 does not speak the protocol.
    handle = getattr(stream, "ptr" if is_cupys else "cuda_stream", None)
    if handle is not None:
        return borrow(handle, device, stream)
    if isinstance(stream, int):
        raise TypeError("a bare integer is not a stream; wrap it with Stream.from_handle(handle)")
    raise TypeError(
        "a stream must be a Stream or have __cuda_stream__ or cuda_stream, "
        f"which {type(stream).__name__} does not"
    )


@cython.final
cdef class Event:
    """A point in a stream's work. `Stream.record` makes one."""

    def __init__(self):
        raise TypeError("an Event is made by Stream.record()")

    def __dealloc__(self):
        if self._handle != NULL:
            cuda.cuEventDestroy(self._handle)

    def query(self):
        """Whether the work before the event has finished."""
        if self._handle == NULL:
            return True
        cdef Scope scope
        check(enter_device(self._device, &scope))
        cdef Status status = cuda.cuEventQuery(self._handle)
        leave_device(&scope)
        if cuda.result_of(status) != cuda.CUDA_ERROR_NOT_READY:
            check(status)
        return status == OK

    def synchronize(self):
        """Wait until the work before the event has finished. Ctrl-C ends the wait."""
        if self._handle == NULL:
            return
        if is_main_thread() and not poll(self._device, self._handle, False, SPIN_SECONDS, 0):
            while not poll(self._device, self._handle, False, INTERRUPT_SECONDS, NAP_MICROSECONDS):
                PyErr_CheckSignals()
        block_until_done(self)


cpdef block_until_done(work):
    """The driver's own wait for a GPU's stream or event, which Ctrl-C does not end."""
    cdef Timeline* timeline
    cdef Scope scope
    cdef Status status
    if type(work) is Stream:
        timeline = timeline_meant((<Stream>work).timeline, False)
        if timeline == NULL:
            raise MemoryError()
        status = synchronize(timeline)
        release(timeline)
    else:
        check(enter_device((<Event?>work)._device, &scope))
        with nogil:
            status = cuda.cuEventSynchronize((<Event>work)._handle)
        leave_device(&scope)
    check(status)


cdef Event record_event(int device, CUstream stream):
    cdef Event event = Event.__new__(Event)
    event._device = device
    if device == HOST:
        return event
    cdef Scope scope
    cdef CUevent handle = NULL
    cdef Status status
    check(enter_device(device, &scope))
    with nogil:  # it can wait for room in the stream's queue
        status = cuda.cuEventCreate(&handle, cuda.CU_EVENT_DISABLE_TIMING)
        if status == OK:
            event._handle = handle
            status = cuda.cuEventRecord(handle, stream)
    leave_device(&scope)
    check(status)
    return event
