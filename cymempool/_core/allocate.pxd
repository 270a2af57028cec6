# The one path of an allocation, for Python, the C API and every integration. The fast part is inline.

from cymempool._base.bits cimport lowest_bit
from cymempool._base.compiler cimport likely, unlikely
from cymempool._base.lock cimport Lock, lock, unlock
from cymempool._base.status cimport OK, Status
from cymempool._core.backend cimport (
    MAX_ALIGNMENT,
    PYTHON_RIGHTS,
    SIZE_BITS,
    Allocation,
    Backend,
    BackendBlock,
    Request,
    count_allocation,
    is_cut_off,
    new_allocation,
    new_request,
)
from cymempool._core.out_of_memory cimport raise_failure
from cymempool._core.usage cimport is_within_owner_limit, note_allocated
from cymempool._driver.device cimport HOST
from cymempool._streams.capture cimport is_outside_captures
from cymempool._streams.stream cimport Stream
from cymempool._streams.timeline cimport CAN_CAPTURE, UNSTABLE, Timeline, immediate


cdef Status alloc_slow(Backend backend, Request* request, Allocation* allocation) noexcept nogil
cdef long long convert_size(Backend backend, size) except -1
cdef long long convert_alignment(alignment) except -1
cdef int check_stream(Backend backend, Stream stream) except -1


cdef inline bint alloc_cached(
    Backend backend, size_t size, size_t alignment, Timeline* timeline, int owner, Allocation* allocation
) noexcept nogil:
    """Under the lock: serve a request from the allocator's cache, if that has a block at hand."""
    if unlikely(backend._closed):
        return False
    cdef Timeline* order = &immediate if backend._host_accessible else timeline
    cdef BackendBlock block = backend._reuse(size, alignment, order)
    if unlikely(not block.ptr):
        return False
    count_allocation(&backend._counters, size)
    allocation[0] = new_allocation(block.ptr, block.cookie, size, owner, lowest_bit(alignment), timeline)
    return True


cdef inline bint suits_device(Backend backend, Timeline* timeline) noexcept nogil:
    return likely(timeline.device == backend._device) or timeline.device == HOST or backend._device == HOST


cdef inline bint is_plain(Timeline* timeline) noexcept nogil:
    """Whether the fast path may use a stream: its handle cannot have been reused, and it is not capturing."""
    if likely(not timeline.flags & CAN_CAPTURE):
        return True
    return not timeline.flags & UNSTABLE and is_outside_captures(timeline.handle)


cdef inline Status alloc(
    Backend backend,
    size_t size,
    size_t alignment,
    Timeline* timeline,
    int owner,
    int rights,
    Allocation* allocation,
) noexcept nogil:
    """Allocate on a stream whose timeline the caller keeps alive. On failure `allocation.ptr` is 0.

    The size is under 2**SIZE_BITS and the alignment is a power of two.
    """
    cdef Lock* mutex = backend._lock
    cdef Request request
    cdef bint is_served
    if likely(backend._caches and size and suits_device(backend, timeline) and not is_cut_off(backend)):
        if likely(is_plain(timeline) and is_within_owner_limit(backend._device, owner, size)):
            lock(mutex)
            is_served = alloc_cached(backend, size, alignment, timeline, owner, allocation)
            unlock(mutex)
            if likely(is_served):
                note_allocated(backend, allocation, size, owner)
                return OK
    request = new_request(size, alignment, timeline, owner, rights)
    return alloc_slow(backend, &request, allocation)


cdef extern from *:
    """
    #if PY_VERSION_HEX >= 0x030C0000
    #define cym_is_short(o) PyUnstable_Long_IsCompact((PyLongObject *)(o))
    #define cym_short_value(o) PyUnstable_Long_CompactValue((PyLongObject *)(o))
    #else
    #define cym_is_short(o) (Py_SIZE(o) == 1)
    #define cym_short_value(o) ((Py_ssize_t)((PyLongObject *)(o))->ob_digit[0])
    #endif
    #define cym_short_int(o) (likely(PyLong_CheckExact(o) && cym_is_short(o)) ? cym_short_value(o) : -1)
    """
    Py_ssize_t short_int "cym_short_int"(object value) noexcept  # negative for all but an int of one digit


cdef inline int alloc_or_raise(
    Backend backend, size, Stream stream, alignment, int owner, Allocation* allocation
) except -1:
    """`alloc` for Python callers: checked arguments in, an exception out."""
    cdef size_t step = short_int(alignment)
    if unlikely(step - 1 >= MAX_ALIGNMENT or step & (step - 1)):
        step = convert_alignment(alignment)
    cdef size_t count = short_int(size)
    if unlikely(count >> SIZE_BITS):
        count = convert_size(backend, size)
    if unlikely(stream.timeline.device != backend._device):
        check_stream(backend, stream)
    cdef Status status = alloc(backend, count, step, stream.timeline, owner, PYTHON_RIGHTS, allocation)
    return 0 if likely(status == OK) else raise_failure(backend, status, count, stream.timeline)
