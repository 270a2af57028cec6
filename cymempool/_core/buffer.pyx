"""Memory that is freed when its last holder goes."""

cimport cython

from cymempool._base.status cimport OK, Status
from cymempool._core.acquire cimport check_stream
from cymempool._core.contract cimport Use
from cymempool._core.deferred cimport linger
from cymempool._core.release cimport release
from cymempool._core.uses cimport add_use, drop_use, move_to, use_on
from cymempool._driver.failure cimport check
from cymempool._driver.stream cimport as_stream

from cymempool._base.errors import ClosedError, describe_device


@cython.final
@cython.no_gc_clear
@cython.freelist(64)
cdef class Buffer:
    """An allocation, from `allocate` or `adopt`.

    It keeps its allocator and its stream alive, and is freed in the order of that stream when it is
    closed, leaves a `with` block or is dropped.
    """

    def __init__(self):
        raise TypeError("a Buffer comes from an allocator's allocate() or adopt()")

    def __dealloc__(self):
        if self._allocation.ptr and release(self._allocator, &self._allocation, True):
            linger(self._allocator)

    @property
    def ptr(self):
        """The address: 0 if the buffer is empty or closed."""
        return 0 if self._closed else self._allocation.ptr

    @property
    def size(self):
        """The bytes that were asked for."""
        return self._allocation.size

    @property
    def device(self):
        """The ordinal of the device that the memory is on, or HOST."""
        return self._allocator.device

    @property
    def stream(self):
        """The stream that the buffer was allocated on."""
        return self._stream

    @property
    def allocator(self):
        """The allocator that the buffer came from."""
        return self._allocator

    @property
    def closed(self):
        """Whether `close` has been called."""
        return self._closed

    def record_stream(self, stream):
        """Keep the memory from reuse until the work that `stream` has queued at the free is done."""
        cdef Stream user = as_stream(stream, self._stream.timeline.device)
        cdef Use* use = NULL
        cdef bint added = False
        check(use_on(user.timeline, &use))
        try:
            with cython.critical_section(self):
                if self._closed:
                    raise ClosedError("cannot record a stream on a closed buffer")
                added = self._allocation.ptr != 0 and add_use(&self._allocation, use)
                if user._owner is not None:
                    if self._foreign_streams is None:
                        self._foreign_streams = set()
                    self._foreign_streams.add(user)
        finally:
            if not added:
                drop_use(use)

    def close(self, stream=None):
        """Free the memory in the order of `stream`, by default the buffer's own. Closing again is harmless.

        On another stream, it also waits its turn behind the work that the buffer's own has queued.
        """
        cdef Stream target = None
        cdef Allocation allocation
        if stream is not None:
            target = as_stream(stream, self._stream.timeline.device)
            check_stream(self._allocator, target)
        with cython.critical_section(self):
            allocation = self._allocation
            self._allocation.ptr = 0
            self._closed = True
        if allocation.ptr == 0:
            return
        cdef Status status = OK if target is None else move_to(&allocation, target.timeline, True)
        if status != OK:
            self._allocation, self._closed = allocation, False
            check(status)
        if release(self._allocator, &allocation, True):
            linger(self._allocator)
        self._foreign_streams = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __reduce__(self):
        if self._closed:
            raise ClosedError("cannot pickle a closed buffer")
        return self._allocator._reduce_buffer(self)

    def __repr__(self):
        place = "closed" if self._closed else f"at {self.ptr:#x}"
        return f"<Buffer of {self.size} bytes {place} on {describe_device(self.device)}>"


cdef Buffer new_buffer(AllocatorCore core, Stream stream):
    """Return an empty buffer, for the caller to give an allocation."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer._allocator = core
    buffer._stream = stream
    return buffer
