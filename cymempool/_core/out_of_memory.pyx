"""The out-of-memory ladder: the steps between an allocator's first refusal and the error."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport SIZE_MAX, uint64_t
from libc.string cimport memset

from cymempool._base.atomic cimport fetch_add, load
from cymempool._base.clock cimport now
from cymempool._base.gil cimport is_python_thread
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport (
    AT_LIMIT,
    AT_OWNER_LIMIT,
    INTERRUPTED,
    NO_ADDRESS_SPACE,
    NO_MEMORY,
    OK,
    TOO_LARGE,
    is_out_of_memory,
)
from cymempool._core.backend cimport (
    IS_OVERFLOWING,
    MAY_RECOVER,
    MAY_RUN_PYTHON,
    MAY_WAIT,
    MUST_OVERFLOW,
    THOROUGH,
    Counters,
    Overflow,
)
from cymempool._core.deferred cimport Backlog, drain
from cymempool._core.shrinkers cimport trim_other_pools
from cymempool._core.usage cimport holding_of, stats_of
from cymempool._driver.device cimport HOST, Scope, device_room, enter_device, free_memory, leave_device
from cymempool._streams.capture cimport is_in_a_capture
from cymempool._streams.progress cimport Wait, new_wait, wait_a_little
from cymempool._streams.timeline cimport PENDING_GRAPH, Pending

import _thread
import sys

from cymempool._base.errors import OutOfMemoryError, describe_device
from cymempool._base.sizes import format_size
from cymempool._core.collector import collect_garbage
from cymempool._core.usage import OWNERS, holdings
from cymempool._core.verdict import in_one_line, shortage_of

caches = []  # Each is called with a device, to give back what another library keeps idle on it.
listeners = []  # Each is called with every out-of-memory error, before it is raised, and must not raise.


cdef object interruption = _thread._local()  # the exception behind this thread's INTERRUPTED status

cdef extern from * nogil:
    """
    static __thread struct { int status, owner; unsigned long long pending; } cym_refused;
    """
    # How this thread's latest climb ended.
    Status refused_status "cym_refused.status"
    int refused_owner "cym_refused.owner"
    Pending refused_pending "cym_refused.pending"

cdef enum:
    MOST_HANDLER_CALLS = 100_000  # stops a handler that always says True

cdef enum Outcome:
    NEXT     # The step has changed nothing.
    RETRY    # Ask the allocator again, and if it refuses go on to the next step.
    RESTART  # More may have been freed or have finished, so go back to the first step.
    STOP     # Python code has raised.

cdef struct Shortage:
    Request* request
    Status status        # of the last attempt
    bint in_capture      # so no Python code may run, besides signal handlers
    Backlog backlog      # from the last drain
    Pending elsewhere    # in the device's other pools
    Wait wait            # the one deadline
    bint emptied_caches
    bint collected
    int handler_calls
    bint has_skipped     # a step, because overflow is under way
    bint skips_nothing   # as overflow has failed too

cdef struct Step:
    int rights  # that the request must have
    Outcome (*run)(Backend, Shortage*) noexcept nogil

cdef enum:
    STEP_COUNT = 8

# The allocator has already reclaimed its finished blocks and moved its idle pages.
cdef Step[STEP_COUNT] LADDER = [
    Step(0, finish_deferred_frees),
    Step(0, trim_the_others),
    Step(MAY_WAIT, wait_for_pending_frees),
    Step(MAY_RECOVER, empty_library_caches),
    Step(MAY_RECOVER, run_collector),
    Step(MAY_RECOVER, ask_handler),
    Step(MAY_WAIT, overflow_to_host),
    Step(0, take_skipped_steps),
]


cdef Status climb_ladder(
    Backend backend, Request* request, Timeline* named, Status status, Attempt attempt, BackendBlock* block
) noexcept nogil:
    """Take steps until `attempt` succeeds or none is left. `status` is that of the first refusal."""
    global refused_status, refused_owner, refused_pending
    cdef Shortage shortage
    memset(&shortage, 0, sizeof(shortage))
    shortage.request = request
    shortage.status = status
    fetch_add(&holding_of(backend._device, request.owner).shortages, 1)
    shortage.in_capture = request.in_capture or is_in_a_capture(named)
    lock(backend._lock)
    shortage.wait = new_wait(min(request.seconds, backend._wait_timeout))
    unlock(backend._lock)
    # A wait for the device cannot be called off, and would block the program's calls after the error.
    shortage.wait.follows_legacy = True
    if not is_python_thread():
        request.rights &= ~MAY_RECOVER
    if request.rights & MAY_RECOVER and not shortage.in_capture:
        request.rights |= MAY_RUN_PYTHON

    cdef int index = 0
    cdef Outcome outcome
    while index < STEP_COUNT and is_out_of_memory(shortage.status):
        outcome = NEXT if LADDER[index].rights & ~request.rights else LADDER[index].run(backend, &shortage)
        if outcome == STOP:
            return INTERRUPTED
        if outcome == RETRY:
            shortage.status = attempt(backend, request, block)
            request.may_overflow = False
        index = 0 if outcome == RESTART else index + 1
    refused_status, refused_owner = shortage.status, request.owner
    refused_pending = request.pending | shortage.backlog.own
    return shortage.status


cdef bint is_skipped(Shortage* shortage, Overflow threshold) noexcept nogil:
    """While overflow lasts, request after request would repeat the slow steps in vain."""
    if shortage.skips_nothing or shortage.request.overflow < threshold:
        return False
    shortage.has_skipped = True
    return True


cdef Outcome finish_deferred_frees(Backend backend, Shortage* shortage) noexcept nogil:
    shortage.backlog = drain(backend, shortage.request.rights | THOROUGH)
    return RETRY


cdef Outcome trim_the_others(Backend backend, Shortage* shortage) noexcept nogil:
    shortage.elsewhere = 0
    if shortage.status != NO_MEMORY:
        return NEXT
    shortage.elsewhere = trim_other_pools(backend._device, backend._shrinker)
    # The upstream of an arena may have deferred the slabs that it has just been given.
    shortage.backlog = drain(backend, shortage.request.rights | THOROUGH)
    shortage.elsewhere |= shortage.backlog.others
    return RETRY


cdef bint fits_once_reclaimed(Backend backend, Shortage* shortage) noexcept nogil:
    """Whether the request would fit if all of this allocator's own pending frees had finished."""
    cdef size_t room = 0
    if shortage.status != NO_MEMORY or not backend._caches or backend._host_accessible:
        return shortage.request.is_admitted
    if device_room(backend._device, &room) != OK:
        return True
    lock(backend._lock)
    cdef size_t needed = backend._counters.used + shortage.request.size
    needed -= min(needed, backend._beyond_device())
    unlock(backend._lock)
    return needed <= backend._reserved() + room


cdef Outcome wait_for_pending_frees(Backend backend, Shortage* shortage) noexcept nogil:
    cdef Pending pending = shortage.request.pending | shortage.backlog.own
    if is_skipped(shortage, MUST_OVERFLOW):
        return NEXT
    if pending and not shortage.elsewhere and not fits_once_reclaimed(backend, shortage):
        return NEXT
    if not wait_a_little(&shortage.wait, pending | shortage.elsewhere):
        return NEXT
    return in_python(check_signals, backend, shortage) if shortage.request.rights & MAY_RECOVER else RESTART


cdef bint could_ever_fit(Backend backend, Request* request) noexcept nogil:
    """False if the request would be refused even with nothing else in use."""
    cdef uint64_t bound = load(&holding_of(backend._device, request.owner).bound)
    lock(backend._lock)
    cdef size_t most = backend._largest if backend._limit == SIZE_MAX else backend._limit
    cdef size_t on_device = request.size - min(request.size, backend._beyond_device())
    unlock(backend._lock)
    return on_device <= min(most, backend._capacity) and (not bound or request.size < bound)


cdef Outcome empty_library_caches(Backend backend, Shortage* shortage) noexcept nogil:
    if shortage.emptied_caches or shortage.in_capture:
        return NEXT
    if is_skipped(shortage, IS_OVERFLOWING):
        return NEXT
    shortage.emptied_caches = True
    return in_python(call_caches, backend, shortage)


cdef Outcome run_collector(Backend backend, Shortage* shortage) noexcept nogil:
    if shortage.collected or shortage.in_capture or not could_ever_fit(backend, shortage.request):
        return NEXT
    if is_skipped(shortage, IS_OVERFLOWING):
        return NEXT
    shortage.collected = True
    shortage.emptied_caches = False  # What it frees may go to one of those.
    return in_python(call_collector, backend, shortage)


cdef Outcome ask_handler(Backend backend, Shortage* shortage) noexcept nogil:
    if backend._on_out_of_memory is None or shortage.in_capture:
        return NEXT
    if shortage.handler_calls == MOST_HANDLER_CALLS:
        return NEXT
    shortage.handler_calls += 1
    return in_python(call_handler, backend, shortage)


cdef Outcome overflow_to_host(Backend backend, Shortage* shortage) noexcept nogil:
    shortage.request.may_overflow = shortage.request.overflow != 0
    return RETRY if shortage.request.may_overflow else NEXT


cdef Outcome take_skipped_steps(Backend backend, Shortage* shortage) noexcept nogil:
    if shortage.skips_nothing or not shortage.has_skipped:
        return NEXT
    shortage.skips_nothing = True
    return RESTART


ctypedef bint (*PythonStep)(Backend, Shortage*) except -1


cdef Outcome in_python(PythonStep step, Backend backend, Shortage* shortage) noexcept with gil:
    """Run a step that returns whether it may have freed something. Its time does not count as waiting."""
    cdef double began = now()
    try:
        if not step(backend, shortage):
            return NEXT
    except BaseException as error:
        interruption.error = error
        return STOP
    if step != check_signals:
        shortage.wait.deadline += now() - began
    if step == call_collector or step == call_handler:  # Only these can have destroyed a graph.
        shortage.wait.graph_deadline = 0
    return RESTART


cdef bint check_signals(Backend backend, Shortage* shortage) except -1:
    PyErr_CheckSignals()
    return True


cdef bint call_caches(Backend backend, Shortage* shortage) except -1:
    cdef Scope scope
    if backend._device == HOST or not caches or enter_device(backend._device, &scope) != OK:
        return False
    try:
        for empty in caches:  # The scope's relaxed mode lets other threads' captures survive this.
            empty(backend._device)
    finally:
        leave_device(&scope)
    return True


cdef bint call_collector(Backend backend, Shortage* shortage) except -1:
    collect_garbage(_read_counts, backend)
    return True


def _read_counts(Backend backend):
    """How many allocations an allocator has made, and how many are live."""
    lock(backend._lock)
    cdef Counters counters = backend._counters
    unlock(backend._lock)
    return counters.total_count, counters.live_count


cdef bint call_handler(Backend backend, Shortage* shortage) except -1:
    return bool(backend._on_out_of_memory(shortage.request.size))


cdef Refusal read_refusal(Backend backend, size_t size) noexcept nogil:
    """The figures behind the request that has just failed on this thread."""
    cdef OffDevice off_device = OffDevice(0, 0, 0, 0, 0)
    backend._read_off_device(&off_device)
    cdef Refusal refusal = Refusal(
        size, 0, backend._reserved(), UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, 0, 0, False, off_device
    )
    cdef size_t free = 0
    lock(backend._lock)
    refusal.used, refusal.limit = backend._counters.used, <long long>backend._limit  # SIZE_MAX is UNKNOWN.
    refusal.capacity = <long long>backend._capacity
    if backend._limit == SIZE_MAX and size > backend._largest:
        refusal.capacity = min(backend._capacity, backend._largest)
    unlock(backend._lock)
    if backend._device != HOST and free_memory(backend._device, &free) == OK:
        refusal.device_free = free
    if refused_status == AT_OWNER_LIMIT:
        refusal.library_limit = load(&holding_of(backend._device, refused_owner).bound) - 1
        refusal.library_used = load(&holding_of(backend._device, refused_owner).used)
    refusal.waiting = 0 if not refused_pending else 2 if refused_pending == PENDING_GRAPH else 1
    refusal.no_addresses = refused_status == NO_ADDRESS_SPACE
    return refusal


cdef int raise_failure(Backend backend, Status status, size_t size, Timeline* named) except -1:
    """Raise the exception for an allocation that has just failed on this thread."""
    if status == INTERRUPTED:
        raise interruption.__dict__.pop("error")
    if not is_out_of_memory(status):
        return backend._raise(status)
    error = out_of_memory_error(backend, status, size)
    if is_in_a_capture(named):
        error.add_note("The stream is capturing, so no garbage was collected and no handler was called.")
    raise error


cdef object out_of_memory_error(Backend backend, Status status, size):
    """The error for a request that has failed for good."""
    global refused_status
    refused_status = status
    shortage = shortage_of(read_refusal(backend, min(size, sys.maxsize)))
    device_free = shortage.device_free
    stats = stats_of(backend)
    state = f"{format_size(stats.used)} in use, {format_size(stats.reserved)} reserved, "
    if stats.on_host:
        state += f"{format_size(stats.on_host)} on the host, "
    state += "no limit" if stats.limit is None else f"a limit of {format_size(stats.limit)}"
    if device_free is not None:
        state += f", {format_size(device_free)} free on the device"
    held = [(used, name) for name, (used, _) in holdings().get(backend._device, {}).items() if used]
    if held:
        state += "; held by "
        state += ", ".join([f"{name} {format_size(used)}" for used, name in sorted(held, reverse=True)])
    shortage.libraries = {name: used for used, name in held}
    shortage.library = OWNERS[refused_owner]
    state += f"; {in_one_line(shortage)}"
    if status == AT_LIMIT:
        advice = f"free memory or raise the {type(backend).__name__}'s limit"
    elif status == AT_OWNER_LIMIT:
        advice = "free memory or raise the library's own limit"
    elif status == NO_ADDRESS_SPACE:
        advice = "the process has no address space left, so drop other pools or raise `ulimit -v`"
    elif status == TOO_LARGE:
        advice = f"that is more than {describe_device(backend._device)} can hold, so ask for less"
    else:
        advice = "free memory, here or in other processes"
    message = f"cannot allocate {format_size(size)} on {describe_device(backend._device)}: {state}; {advice}"
    error = OutOfMemoryError(message, size, stats, device_free)
    for listener in listeners:
        listener(error)
    return error
