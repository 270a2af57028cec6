"""Asking any kind of timeline how far it has come, and waiting for what is pending.

Where a stream cannot be fenced, because its handle may be dead or it is capturing, the one way left is to
wait for the whole device. The driver's calls for that invalidate every capture in the context, except
`cuMemFree`, which waits before it frees. It has no deadline, so a helper thread calls it. It also holds up
other threads' launches, so only a caller that is prepared to wait starts it.
"""

from libc.stdint cimport intptr_t

from cymempool._base.atomic cimport exchange, fetch_add, load, raise_to, replace, store
from cymempool._base.clock cimport nap, now
from cymempool._base.status cimport OK, Status
from cymempool._driver cimport cuda
from cymempool._driver.device cimport HOST, MAX_DEVICES, Scope, enter_device, leave_device, retain_context
from cymempool._streams.fence cimport device_waits, pending_on_stream, poll_stream
from cymempool._streams.group cimport Group, poll_group
from cymempool._streams.timeline cimport (
    GROUP,
    MANUAL,
    NO_HANDLE,
    PENDING_GRAPH,
    PENDING_WORK,
    UNSTABLE,
    current_epoch,
    device_passed,
    end_epoch,
    legacy_timeline,
    passed_epoch,
    pending_device,
)


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)

cdef enum:
    FIRST_NAP_MICROSECONDS = 20
    LONGEST_NAP_MICROSECONDS = 1000

# The driver reports a destroyed graph a moment late. After a wait for that has come to nothing, the graphs
# are probably still in use, so for a while the waits are shorter.
cdef double GRAPH_GRACE_SECONDS = 0.05
cdef double SHORT_GRAPH_GRACE_SECONDS = 0.005
cdef double SHORT_GRACE_LASTS_SECONDS = 0.25

cdef uint64_t rounds = 0                 # atomic
cdef uint64_t short_grace_until = 0      # atomic, in microseconds
cdef uint64_t failed_waits[MAX_DEVICES]  # atomic: 1 from a wait's failure until somebody has been told
cdef uint64_t put_off_at[MAX_DEVICES]    # atomic: the epoch since which a wait has been put off, or 0


cdef Poll new_poll(int thrift) noexcept nogil:
    return Poll(fetch_add(&rounds, 1) + 1, thrift)


cdef bint has_passed(Timeline* timeline, uint64_t epoch, Poll poll) noexcept nogil:
    """Whether the work queued by `epoch` has finished. Never waits; a driver error counts as no."""
    if passed_epoch(timeline) >= epoch:
        return True
    if timeline.flags & (MANUAL | NO_HANDLE) or load(&timeline.polled) == poll.round:
        return False
    if poll.thrift == NO_DRIVER:
        return False
    if poll.thrift == QUERIES_ONLY and timeline.flags & GROUP:
        poll_group(<Group*>timeline, 0, EAGER)
    elif poll.thrift == QUERIES_ONLY:
        poll_stream(timeline, 0, 0 if timeline.flags & UNSTABLE else end_epoch())
    elif timeline.flags & GROUP:
        poll_group(<Group*>timeline, epoch, poll.thrift)
    else:
        poll_stream(timeline, epoch, 0)
    if passed_epoch(timeline) >= epoch:
        return True
    store(&timeline.polled, poll.round)
    return False


cdef Pending pending_on(Timeline* timeline) noexcept nogil:
    """What the epochs that `has_passed` has just said no to are waiting for."""
    if timeline.flags & GROUP:
        return load(&(<Group*>timeline).pending) or PENDING_WORK
    return PENDING_GRAPH if timeline.flags & MANUAL else pending_on_stream(timeline)


cdef Status wait_for_device(int device) noexcept nogil:
    cdef cuda.CUdeviceptr token = 0
    cdef void* host_token = NULL
    cdef Scope scope
    cdef Status status = enter_device(device, &scope)
    if status != OK:
        return status
    if cuda.cuMemAlloc(&token, 1) == OK:
        status = cuda.cuMemFree(token)
        if status != OK:  # so that a passing failure does not leak it
            cuda.cuMemFree(token)
    else:  # The device is full. cuMemFreeHost waits in the same way.
        status = cuda.cuMemHostAlloc(&host_token, 1, 0) or cuda.cuMemFreeHost(host_token)
    leave_device(&scope)
    return status


cdef void* run_device_wait(void* argument) noexcept nogil:
    cdef int device = <int><intptr_t>argument
    cdef uint64_t epoch = end_epoch()
    if wait_for_device(device) == OK:
        raise_to(&device_passed[device - HOST], epoch)
    else:
        store(&failed_waits[device], 1)
    store(&device_waits[device], 0)
    return NULL


cdef bint start_device_wait(int device) noexcept nogil:
    """See that a wait for the device is in flight. False if the last one failed, or none can be started."""
    cdef pthread_t thread
    store(&put_off_at[device], 0)
    if exchange(&device_waits[device], 1):
        return True
    cdef void* argument = <void*><intptr_t>device
    if exchange(&failed_waits[device], 0) or pthread_create(&thread, NULL, run_device_wait, argument):
        store(&device_waits[device], 0)
        return False
    pthread_detach(thread)
    return True


cdef bint is_put_off(int device) noexcept nogil:
    """Whether the legacy stream, which follows every blocking one, has yet to pass a fence.

    The fence outlasts the request, so that retries get there even if the stream is never idle.
    """
    cdef Timeline* legacy = legacy_timeline(device)
    replace(&put_off_at[device], 0, current_epoch())
    if has_passed(legacy, load(&put_off_at[device]), new_poll(EAGER)):
        return False
    return pending_on_stream(legacy) == PENDING_WORK


cdef bint start_device_waits(Pending pending, bint follows_legacy) noexcept nogil:
    """Return whether any is in flight, or put off."""
    cdef bint started = False
    cdef int device
    for device in range(MAX_DEVICES):
        if pending & pending_device(device) and retain_context(device) == OK:
            started |= (follows_legacy and is_put_off(device)) or start_device_wait(device)
    return started


cdef Wait new_wait(double seconds) noexcept nogil:
    return Wait(seconds, now() + seconds, 0, FIRST_NAP_MICROSECONDS, False)


cdef bint is_in_graph_grace(Wait* wait, double time) noexcept nogil:
    cdef bint is_short = time * 1e6 < load(&short_grace_until)
    if not wait.graph_deadline:
        wait.graph_deadline = time + (SHORT_GRAPH_GRACE_SECONDS if is_short else GRAPH_GRACE_SECONDS)
    if time >= wait.graph_deadline:
        store(&short_grace_until, <uint64_t>((time + SHORT_GRACE_LASTS_SECONDS) * 1e6))
    return time < wait.graph_deadline


cdef bint wait_a_little(Wait* wait, Pending pending) noexcept nogil:
    """Take one nap. False, with no nap, if the time is up or waiting cannot help."""
    cdef double time = now()
    cdef bint is_worthwhile = pending & PENDING_WORK
    # Work that finishes by itself may be enough, so for half of the time the device is left alone.
    if not is_worthwhile or time >= wait.deadline - wait.seconds / 2:
        is_worthwhile |= start_device_waits(pending, wait.follows_legacy)
    if not is_worthwhile and pending & PENDING_GRAPH:
        is_worthwhile = is_in_graph_grace(wait, time)
    if not is_worthwhile or time >= wait.deadline:
        return False
    nap(wait.microseconds)
    wait.microseconds = min(2 * wait.microseconds, LONGEST_NAP_MICROSECONDS)
    return True


cdef bint wait_until_passed(Timeline* timeline, uint64_t epoch, Wait* wait) noexcept nogil:
    while not has_passed(timeline, epoch, new_poll(EAGER)):
        if not wait_a_little(wait, pending_on(timeline)):
            return False
    return True
