"""Which timeline a stream has.

Two timelines for one stream only lose some reuse. One timeline for two streams would corrupt memory, so
wherever the identity of a stream is in doubt it gets a new timeline. A library with a group has timelines of
its own, even for streams that others use too: their gate is the group.
"""

from libc.stdint cimport uint64_t

from cymempool._base.atomic cimport load, replace
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.status cimport NO_RECORDS, OK
from cymempool._driver cimport cuda
from cymempool._driver.cuda cimport CU_STREAM_PER_THREAD
from cymempool._driver.device cimport (
    HOST,
    MAX_DEVICES,
    Scope,
    current_device,
    device_of_stream,
    enter_device,
    is_other_context_current,
    leave_device,
    retain_context,
)
from cymempool._streams.capture cimport announce_capture, id_of, is_capturing, is_outside_captures
from cymempool._streams.fence cimport fence_now, fence_when_named
from cymempool._streams.group cimport (
    count_external,
    cupy_streams,
    join,
    poll_group,
    torch_streams,
    use_device,
)
from cymempool._streams.progress cimport EAGER
from cymempool._streams.timeline cimport (
    CAN_CAPTURE,
    FOREIGN,
    NO_HANDLE,
    OWNS_HANDLE,
    PER_THREAD,
    current_epoch,
    find_published,
    is_another_threads,
    legacy_timeline,
    new_timeline,
    publish,
    release,
    retain,
    this_thread,
)


cdef uint64_t service_streams[MAX_DEVICES]


cdef Status create_stream(int device, Timeline** timeline) noexcept nogil:
    """Make a non-blocking stream that lives as long as its timeline."""
    cdef Timeline* made = new_timeline(OWNS_HANDLE | CAN_CAPTURE, device, NULL, 0)
    if made == NULL:
        return NO_RECORDS
    cdef Scope scope
    cdef CUstream handle = NULL
    cdef void* dropped = drop_gil()  # The driver can wait for the device's queued work.
    cdef Status status = enter_device(device, &scope)
    if status == OK:
        status = cuda.cuStreamCreate(&handle, cuda.CU_STREAM_NON_BLOCKING)
        leave_device(&scope)
    retake_gil(dropped)
    if status != OK:
        release(made)
        return status
    made.handle = handle
    publish(made, <size_t>handle)
    timeline[0] = made
    return OK


cdef Status service_stream(int device, Timeline** timeline) noexcept nogil:
    """Lend the device's stream for our own short work. It is never captured and never destroyed."""
    cdef Status status
    if not load(&service_streams[device]):
        status = create_stream(device, timeline)
        if status != OK:
            return status
        if not replace(&service_streams[device], 0, <uint64_t>timeline[0]):
            release(timeline[0])
    timeline[0] = <Timeline*>load(&service_streams[device])
    return OK


cdef inline size_t key_in(Group* group, size_t name) noexcept nogil:
    """A name is a handle, which is even, or an odd number for a default stream."""
    return name if group == NULL else name | <size_t>group.index << 56


cdef inline Group* group_of(Timeline* timeline) noexcept nogil:
    return <Group*>timeline.gate if timeline.gate != timeline else NULL


cdef Timeline* new_in(Group* group, int flags, int device, CUstream handle, uint64_t id) noexcept nogil:
    cdef Timeline* timeline = new_timeline(flags, device, handle, id)
    if timeline != NULL and group != NULL:
        timeline.gate = &group.timeline
        use_device(group, device)
    return timeline


cdef Timeline* find_stable(Group* group, CUstream handle) noexcept nogil:
    cdef Timeline* timeline = find_published(key_in(group, <size_t>handle))
    if timeline != NULL and timeline.flags & FOREIGN:
        release(timeline)
        return NULL
    return timeline


cdef Timeline* register_stable_stream(Group* group, CUstream handle, int device) noexcept nogil:
    """Return a reference to the timeline of a library's own stream, or NULL if malloc fails.

    The library calls `close_timeline` before it destroys the stream, so a free on it needs no fence.
    """
    cdef Timeline* timeline = find_stable(group, handle)
    if timeline != NULL:
        return timeline
    timeline = new_in(group, CAN_CAPTURE, device, handle, 0)
    if timeline != NULL and not join(group, timeline):
        release(timeline)
        return NULL
    if timeline != NULL:
        publish(timeline, key_in(group, <size_t>handle))
    return timeline


cdef bint join_if_stable(Group* group, CUstream handle, int device) noexcept nogil:
    """For a stream that a library has borrowed: make it a member if its owner will tell us of its end."""
    if torch_streams.discover != NULL and device != HOST:
        torch_streams.discover(device)
    cdef Timeline* timeline = find_stable(NULL, handle)
    if timeline == NULL:
        timeline = find_stable(&torch_streams, handle)
    if timeline == NULL:
        timeline = find_stable(&cupy_streams, handle)
    if timeline == NULL:
        return False
    cdef bint joined = load(&timeline.groups) >> group.index & 1 or join(group, timeline)
    release(timeline)
    return joined


cdef Status library_timeline(Group* group, CUstream handle, int device, Timeline** timeline) noexcept nogil:
    """Give a reference to the timeline of a live stream.

    `device` says whose default stream the handles 0, 1 and 2 mean; HOST is the thread's current device.
    """
    cdef Status status
    cdef bint capturing = False
    if <size_t>handle <= <size_t>CU_STREAM_PER_THREAD:
        status = (current_device(&device) if device == HOST else OK) or retain_context(device)
        if status != OK:
            return status
        timeline[0] = default_timeline(group, handle, device)
    else:
        timeline[0] = find_stable(group, handle)
        if timeline[0] != NULL:
            return OK
        status = device_of_stream(handle, &device) or is_capturing(handle, &capturing)
        if status != OK:
            return status
        timeline[0] = foreign(group, handle, device, 0 if capturing else id_of(handle))
    return OK if timeline[0] != NULL else NO_RECORDS


cdef Timeline* timeline_meant(Timeline* named, bint capturing) noexcept nogil:
    """Return a reference to the timeline that a stream kept from earlier means on this thread, now.

    NULL if malloc fails.
    """
    if is_another_threads(named):
        return default_timeline(group_of(named), CU_STREAM_PER_THREAD, named.device)
    if not named.flags & FOREIGN or capturing:
        return retain(named)
    cdef uint64_t id = id_of(named.handle)
    if id and id == named.id:
        fence_when_named(named)
        return retain(named)
    return foreign(group_of(named), named.handle, named.device, id)


cdef Timeline* foreign(Group* group, CUstream handle, int device, uint64_t id) noexcept nogil:
    cdef Timeline* timeline = find_published(key_in(group, <size_t>handle))
    if timeline != NULL and not timeline.flags & FOREIGN:
        return timeline
    if timeline != NULL and (not id or timeline.id != id):
        release(timeline)
        timeline = NULL
    if timeline == NULL:
        timeline = new_in(group, FOREIGN | CAN_CAPTURE, device, handle, id)
        if timeline == NULL or not id:
            return timeline
        publish(timeline, key_in(group, <size_t>handle))
    fence_when_named(timeline)
    return timeline


cdef Timeline* default_timeline(Group* group, CUstream handle, int device) noexcept nogil:
    if group != NULL and is_other_context_current():
        return in_other_context(group, handle, device)
    if handle != CU_STREAM_PER_THREAD:
        if group == NULL:
            return legacy_timeline(device)
        use_device(group, device)
        return &group.legacy[device]
    cdef size_t key = key_in(group, (this_thread() * MAX_DEVICES + device) * 4 + 1)
    cdef Timeline* timeline = find_published(key)
    if timeline == NULL:
        timeline = new_in(group, PER_THREAD | CAN_CAPTURE, device, handle, this_thread())
        if timeline != NULL:
            publish(timeline, key)
    return timeline


cdef Timeline* in_other_context(Group* group, CUstream handle, int device) noexcept nogil:
    """A green context has default streams of its own, which a fence in the primary context would miss."""
    cdef uint64_t id = id_of(handle) if is_outside_captures(handle) else 0
    cdef Timeline* timeline = find_published(key_in(group, id * 4 + 3)) if id else NULL
    if timeline == NULL:
        count_external(group, device, 1)
        timeline = new_in(group, NO_HANDLE, device, NULL, 0)
        if timeline != NULL and id:
            publish(timeline, key_in(group, id * 4 + 3))
    return timeline


cdef void prepare_capture(Group* group, CUstream handle, int device) noexcept nogil:
    """Announce a capture that is about to begin, and first fence the streams that it puts out of reach."""
    cdef Timeline* ours = find_stable(NULL, handle)
    if ours != NULL:
        fence_now(ours)
        release(ours)
    if group != NULL:
        poll_group(group, current_epoch(), EAGER)
    announce_capture(device, handle, &group.timeline if group != NULL else NULL)
