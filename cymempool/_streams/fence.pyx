"""Fences: the events that show how far one stream has come.

A fence is recorded only when somebody asks about the stream, unless its handle may be unusable by then. If
a fence cannot be recorded, its epoch passes with a later fence, or with a wait for the whole device.
"""

from cymempool._base.atomic cimport load, raise_to, store
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport OK
from cymempool._driver cimport cuda
from cymempool._driver.device cimport Scope, enter_device, leave_device, retain_context
from cymempool._streams.capture cimport (
    FULL_ACCESS,
    NO_ACCESS,
    Access,
    begin_access,
    end_access,
    id_of,
    is_nonblocking,
    is_outside_captures,
)
from cymempool._streams.timeline cimport (
    FENCES,
    FOREIGN,
    MANUAL,
    NO_HANDLE,
    PENDING_WORK,
    Fence,
    end_epoch,
    find_published,
    immediate,
    is_another_threads,
    is_closed,
    passed_epoch,
    pending_device,
    publish_beside,
    release,
    unpublish,
    usable_handle,
)


cdef size_t UNIDENTIFIED = <size_t>1 << 62  # in the key of a timeline that has no id and lacks a fence
cdef uint64_t any_unidentified = 0          # atomic: whether there has ever been one


cdef bint is_usable(Timeline* timeline, Access access) noexcept nogil:
    """Whether an event may be recorded now. During a wait for the device, cuEventRecord would block."""
    if access == NO_ACCESS or load(&device_waits[timeline.device]):
        return False
    return is_outside_captures(usable_handle(timeline))


cdef bint record_fence(Timeline* timeline, uint64_t epoch) noexcept nogil:
    # With no slot left the newest fence moves forward. The older ones stay, so that a stream that is never
    # idle still shows progress.
    cdef int slot = min(timeline.fence_count, FENCES - 1)
    cdef Fence* fence = &timeline.fences[slot]
    cdef CUstream handle = usable_handle(timeline)
    if fence.event == NULL and cuda.cuEventCreate(&fence.event, cuda.CU_EVENT_DISABLE_TIMING) != OK:
        fence.event = NULL
        return False
    fence.epoch = epoch
    # If the stream has just joined a capture, the event is in it, and a query would invalidate it.
    cdef bint recorded = cuda.cuEventRecord(fence.event, handle) == OK and is_outside_captures(handle)
    timeline.fence_count = slot + recorded
    note_newest_fence(timeline)
    return recorded


cdef void note_newest_fence(Timeline* timeline) noexcept nogil:
    cdef int count = timeline.fence_count
    store(&timeline.fenced, timeline.fences[count - 1].epoch if count else load(&timeline.passed))


cdef uint64_t add_fence(Timeline* timeline) noexcept nogil:
    """Under the timeline's lock: try to fence the current epoch, and return it."""
    cdef uint64_t epoch = end_epoch()
    cdef Scope scope
    cdef bint recorded = False
    cdef Access access
    if enter_device(timeline.device, &scope) == OK:
        access = begin_access(timeline)
        recorded = is_usable(timeline, access) and record_fence(timeline, epoch)
        end_access(access)
        leave_device(&scope)
    store(&timeline.unfenced, 0 if recorded else epoch)
    return epoch


cdef void retire_fences(Timeline* timeline) noexcept nogil:
    """Under the timeline's lock, in its context: take off the fences that have passed."""
    cdef Fence oldest
    cdef Status status
    cdef int index
    while timeline.fence_count:
        oldest = timeline.fences[0]
        status = cuda.cuEventQuery(oldest.event)
        if cuda.result_of(status) == cuda.CUDA_ERROR_NOT_READY:
            return
        if status == OK:
            # A driver pool cannot trim a free that was only queried. This returns at once.
            if load(&timeline.passed) < load(&timeline.pooled):
                cuda.cuEventSynchronize(oldest.event)
            raise_to(&timeline.passed, oldest.epoch)
        elif timeline.fence_count == 1:  # An event that landed in somebody's capture never passes.
            raise_to(&timeline.unfenced, oldest.epoch)
        for index in range(1, FENCES):
            timeline.fences[index - 1] = timeline.fences[index]
        timeline.fences[FENCES - 1] = oldest
        timeline.fence_count -= 1
        note_newest_fence(timeline)


cdef void fence_now(Timeline* timeline) noexcept nogil:
    """Record a fence on a stream that is known to be alive."""
    # A fence through the legacy stream holds up other streams, so it is left until it is needed.
    if timeline.handle == NULL or timeline.flags & MANUAL or is_another_threads(timeline):
        return
    lock(&timeline.lock)
    if not is_closed(timeline):
        add_fence(timeline)
    if load(&timeline.unfenced) and timeline.flags & FOREIGN and not timeline.id and not timeline.later_id:
        remember_unidentified(timeline)
    unlock(&timeline.lock)


cdef void remember_unidentified(Timeline* timeline) noexcept nogil:
    """A stream that was first seen in a capture has no id, and its handle may pass to a new stream.

    But ids only increase. If the handle later has a smaller id than a stream made now, it is still the same
    stream.
    """
    cdef CUstream scratch = NULL
    cdef Scope scope
    if enter_device(timeline.device, &scope) != OK:
        return
    if cuda.cuStreamCreate(&scratch, cuda.CU_STREAM_NON_BLOCKING) == OK:
        timeline.later_id = id_of(scratch)
        cuda.cuStreamDestroy(scratch)
    leave_device(&scope)
    if timeline.later_id:
        store(&any_unidentified, 1)
        publish_beside(timeline, <size_t>timeline.handle | UNIDENTIFIED)


cdef void fence_when_named(Timeline* timeline) noexcept nogil:
    """Record the fences that earlier frees could not, on a foreign stream whose id has just been checked."""
    if load(&timeline.unfenced):
        fence_now(timeline)
    cdef Timeline* earlier
    cdef bint may_go_on = load(&any_unidentified) != 0
    while may_go_on:
        earlier = find_published(<size_t>timeline.handle | UNIDENTIFIED)
        if earlier == NULL:
            return
        may_go_on = fence_if_same(earlier, timeline)
        release(earlier)


cdef bint fence_if_same(Timeline* earlier, Timeline* named) noexcept nogil:
    """Fence an unidentified timeline if it is the named stream's. Return whether it is now unpublished.

    It stays published only if that fence fails, as when another thread has just begun a capture.
    """
    lock(&earlier.lock)
    cdef bint is_same = named.id < earlier.later_id and named.device == earlier.device
    if is_same:
        add_fence(earlier)
    cdef bint has_failed = is_same and load(&earlier.unfenced)
    if not has_failed:
        unpublish(earlier)
        if is_same:  # The next fence that it lacks publishes it again.
            earlier.later_id = 0
    unlock(&earlier.lock)
    return not has_failed


cdef void close_timeline(Timeline* timeline) noexcept nogil:
    """Record a last fence on a stream that is about to be destroyed. Its handle is not used again."""
    unpublish(timeline)
    lock(&timeline.lock)
    if not is_closed(timeline):
        retain_context(timeline.device)
        store(&timeline.last_epoch, add_fence(timeline))
    unlock(&timeline.lock)


cdef bint is_idle(Timeline* timeline) noexcept nogil:
    """Under the timeline's lock, in its context: whether a query, which needs no event, finds no work."""
    cdef Access access = begin_access(timeline)
    cdef bint idle = False
    if access == FULL_ACCESS and is_usable(timeline, access):
        idle = cuda.cuStreamQuery(timeline.handle) == OK
        if not idle and not timeline.is_nonblocking:
            timeline.is_nonblocking = is_nonblocking(timeline.handle)
    end_access(access)
    return idle


cdef void poll_stream(Timeline* timeline, uint64_t wanted, uint64_t idle_epoch) noexcept nogil:
    """Bring a stream's timeline up to date, and see that the epoch `wanted` has a fence. Never waits.

    Given an `idle_epoch` that has just ended, a stream that is found idle passes it with no fence.
    """
    cdef Scope scope
    if retain_context(timeline.device) != OK or enter_device(timeline.device, &scope) != OK:
        return
    lock(&timeline.lock)
    retire_fences(timeline)
    cdef bint may_query = idle_epoch and not timeline.fence_count
    if timeline.flags & (FOREIGN | NO_HANDLE) or is_closed(timeline):
        pass
    elif may_query and load(&timeline.pooled) <= load(&timeline.passed) and is_idle(timeline):
        raise_to(&timeline.passed, idle_epoch)
    # Moving the newest fence again and again would fill the queue of a stream that is stuck.
    elif max(load(&timeline.fenced), passed_epoch(timeline)) < wanted and timeline.fence_count < FENCES:
        add_fence(timeline)
        retire_fences(timeline)
    unlock(&timeline.lock)
    leave_device(&scope)


cdef Pending pending_on_stream(Timeline* timeline) noexcept nogil:
    """What a stream's epochs that have not passed are waiting for."""
    cdef uint64_t passed = passed_epoch(timeline)
    if not timeline.flags & NO_HANDLE and load(&timeline.unfenced) <= passed:
        return PENDING_WORK
    return pending_device(timeline.device) | (PENDING_WORK if load(&timeline.fenced) > passed else 0)


cdef Status synchronize(Timeline* timeline) noexcept nogil:
    """Wait for a stream that the caller has just named, and note that its epochs have passed."""
    if timeline == &immediate:
        return OK
    cdef Scope scope
    cdef Status status = enter_device(timeline.device, &scope)
    if status != OK:
        return status
    cdef uint64_t epoch = end_epoch()
    cdef void* dropped = drop_gil()
    status = cuda.cuStreamSynchronize(usable_handle(timeline))
    retake_gil(dropped)
    leave_device(&scope)
    if status == OK and not timeline.flags & NO_HANDLE:
        raise_to(&timeline.passed, epoch)
    return status
