"""The slow path of an allocation: any stream, any alignment, any allocator. And the checks of arguments."""

from libc.stdint cimport SIZE_MAX

from cymempool._base.atomic cimport fetch_add, raise_to
from cymempool._base.bits cimport round_up
from cymempool._base.status cimport (
    AT_LIMIT,
    AT_OWNER_LIMIT,
    CLOSED,
    NO_RECORDS,
    TOO_LARGE,
    WRONG_DEVICE,
    is_out_of_memory,
)
from cymempool._core.backend cimport IN_STREAM_ORDER, MAY_RUN_PYTHON, MAY_WAIT, NO_OVERFLOW, padding
from cymempool._core.deferred cimport drain, is_drain_due
from cymempool._core.out_of_memory cimport climb_ladder, out_of_memory_error
from cymempool._core.record_stream cimport drop_references, new_use
from cymempool._core.usage cimport FAILED, observe
from cymempool._driver.cuda cimport driver_status
from cymempool._streams.capture cimport graph_timeline, is_capturing, is_in_a_capture
from cymempool._streams.lookup cimport timeline_meant
from cymempool._streams.stream cimport no_stream
from cymempool._streams.timeline cimport NO_HANDLE, PER_THREAD

from cymempool._base.errors import device_mismatch
from cymempool._base.sizes import as_integer


cdef Status alloc_slow(Backend backend, Request* request, Allocation* allocation) noexcept nogil:
    cdef Timeline* named = request.timeline
    cdef BackendBlock block = BackendBlock(0, 0)
    allocation[0] = new_allocation(0, 0, 0, request.owner, lowest_bit(request.alignment), named)
    if not suits_device(backend, named):
        return WRONG_DEVICE
    if is_cut_off(backend):
        return driver_status()
    if request.size == 0:
        return admit(backend, request)

    cdef Status status = settle_order(backend, request, allocation)
    if status == OK and not (named.flags & CAN_CAPTURE and reuse(backend, request, &block)):
        if is_drain_due():
            drain(backend, request.rights)
        status = ask_backend(backend, request, &block)
    if is_out_of_memory(status):
        status = climb_ladder(backend, request, named, status, ask_backend, &block)
    if status != OK:
        if is_out_of_memory(status) and request.rights & MAY_WAIT:  # The others are only probes.
            observe(FAILED, backend, 0, request.size, named, request.owner)
        drop_references(allocation)
        return status
    allocation.ptr, allocation.cookie, allocation.size = block.ptr, block.cookie, request.size
    note_allocated(backend, allocation, request.size, request.owner)
    return OK


cdef Status settle_order(Backend backend, Request* request, Allocation* allocation) noexcept nogil:
    """Work out the allocation's stream and graph, and in whose order the allocator must serve it."""
    cdef Timeline* named = request.timeline
    cdef Timeline* graph = NULL
    cdef bint in_order = backend._freeing == IN_STREAM_ORDER and not backend._host_accessible
    cdef bint capturing = named.flags & PER_THREAD  # Perhaps: `graph_timeline` finds out.
    cdef Status status = OK
    if named.flags & CAN_CAPTURE and not capturing:
        status = is_capturing(named.handle, &capturing)
    if status == OK and named.flags & UNSTABLE:
        named = timeline_meant(named, capturing)
        if named == NULL:
            return NO_RECORDS
        allocation.timeline = named
        allocation.retains_timeline = True
    if status == OK and capturing:
        status = graph_timeline(named, &graph)
    if status != OK:
        return status

    request.timeline = named if in_order else &immediate
    request.in_capture |= graph != NULL
    if graph != NULL:
        allocation.uses = new_use(graph, NULL)
        if allocation.uses == NULL:
            return NO_RECORDS
        allocation.uses.is_birthplace = True
        request.rights &= ~MAY_RUN_PYTHON
        # A driver pool would hand the allocation over to the graph, so it is asked outside the capture.
        request.timeline = graph if in_order and backend._caches else &immediate
    elif in_order and not backend._caches and not named.flags & CAN_CAPTURE:
        # Work on the legacy stream would invalidate a blocking stream's capture.
        if named.flags & NO_HANDLE or is_in_a_capture(named):
            request.timeline = &immediate
    return OK


cdef bint reuse(Backend backend, Request* request, BackendBlock* block) noexcept nogil:
    """Try the cache for a stream that the fast path may not have been able to use."""
    cdef Allocation made
    if not backend._caches or not is_within_owner_limit(backend._device, request.owner, request.size):
        return False
    lock(backend._lock)
    cdef bint is_served = alloc_cached(backend, request.size, request.alignment, request.timeline, 0, &made)
    unlock(backend._lock)
    if is_served:
        block[0] = BackendBlock(made.ptr, made.cookie)
    return is_served


cdef Status admit(Backend backend, Request* request) noexcept nogil:
    """Refuse at once what no reclaiming or waiting could make room for."""
    cdef size_t size = request.size
    cdef Status status = OK
    lock(backend._lock)
    cdef size_t needed = backend._counters.used + size
    needed -= min(needed, backend._beyond_device())
    if backend._closed:
        status = CLOSED
    elif size and not is_within_owner_limit(backend._device, request.owner, size):
        status = AT_OWNER_LIMIT
    elif size and needed > backend._limit:
        status = AT_LIMIT
    elif size and needed > backend._capacity:
        status = TOO_LARGE
    elif size > backend._largest and backend._limit == SIZE_MAX:
        status = TOO_LARGE
    unlock(backend._lock)
    return status


cdef Status ask_backend(Backend backend, Request* request, BackendBlock* block) noexcept nogil:
    """Make one attempt, which never waits for the GPU."""
    cdef Status status = admit(backend, request)
    request.is_admitted = status == OK
    request.pending, request.overflow = 0, NO_OVERFLOW
    if status != OK:
        return status
    cdef size_t extra = padding(backend, request.alignment)
    request.size += extra
    status = backend._allocate(request, block)
    request.size -= extra
    if status != OK:
        return status
    if extra:
        block.ptr = round_up(block.ptr, request.alignment)
    if not backend._caches:
        raise_to(&backend._peak_held, fetch_add(&backend._held, request.size + extra) + request.size + extra)
    lock(backend._lock)
    count_allocation(&backend._counters, request.size)
    unlock(backend._lock)
    return OK


cdef long long convert_size(Backend backend, size) except -1:
    size = as_integer(size, "the size")
    if size < 0:
        raise ValueError(f"the size must not be negative, and {size} is")
    if size >> SIZE_BITS:
        raise out_of_memory_error(backend, TOO_LARGE, size)
    return size


cdef long long convert_alignment(alignment) except -1:
    alignment = as_integer(alignment, "the alignment")
    if not 0 < alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
        raise ValueError(f"the alignment must be a power of two from 1 to 2**30, not {alignment}")
    return alignment


cdef int check_stream(Backend backend, Stream stream) except -1:
    """Device memory goes with its own device's streams, and host memory with any."""
    if backend._device != HOST and stream.timeline.device != backend._device and stream is not no_stream:
        raise device_mismatch("stream", stream.timeline.device, "allocator", backend._device)
    return 0
