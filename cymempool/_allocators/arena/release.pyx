"""Giving pages back on a timer: those idle for `release_after`, and idle host pages after an overflow.

A freed page is safe to unmap only behind a fence, but the timer records none: cuEventRecord would race with a
capture that the program begins. It asks the program's next allocation to. If none comes the program is quiet,
and the timer only asks the driver whether the streams are idle.
"""

from libc.stdint cimport SIZE_MAX
from posix.unistd cimport usleep

from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.heap cimport NATIVE, OVERFLOW, Block, Walk
from cymempool._allocators.arena.page_table cimport Mapping
from cymempool._allocators.arena.regions cimport region_after
from cymempool._allocators.arena.shrink cimport Quota, give_back, give_back_idle, new_quota, pick_idle
from cymempool._allocators.arena.state cimport TIMER_ASKS, Region, StreamList, is_overflowing
from cymempool._allocators.arena.stream_lists cimport all_blocks, reclaim
from cymempool._allocators.arena.tiers cimport note_use
from cymempool._base.atomic cimport load
from cymempool._base.clock cimport now
from cymempool._base.lock cimport lock, unlock
from cymempool._base.table cimport Entry, table_after
from cymempool._core.backend cimport UNATTENDED
from cymempool._core.deferred cimport drain
from cymempool._streams.progress cimport EAGER, NO_DRIVER, QUERIES_ONLY
from cymempool._streams.timeline cimport MANUAL, passed_epoch


# A query invalidates a capture that begins at the same instant, and only announced ones can be kept apart
# from it. So the timer holds the GIL, which stops Python from beginning another, and first lets a call that
# has just dropped the GIL finish.
cdef int SETTLE_MICROSECONDS = 1000
cdef double SECONDS_BETWEEN_QUERIES = 0.2


cdef void note_use_of_all(State* state) noexcept nogil:
    cdef Entry* entry = table_after(&state.pages.mappings, NULL)
    while entry != NULL:
        note_use(state, entry.key, (<Mapping*>entry).page.size)
        entry = table_after(&state.pages.mappings, entry)


cdef void answer_timer(State* state) noexcept nogil:
    """For an allocation, outside the lock."""
    lock(&state.lock)
    cdef bint is_asked = state.detours & TIMER_ASKS
    state.detours &= ~TIMER_ASKS
    unlock(&state.lock)
    if is_asked:
        reclaim(state, EAGER, True)


cdef bint has_unreclaimed(State* state, bint on_device) noexcept nogil:
    cdef Region* region = &state.region
    while region != NULL and not region.away.count and not (on_device and region.streams.count):
        region = region.next
    return region != NULL


cdef void release_idle(Backend arena, State* state) noexcept:
    """One tick of the timer. It records no event and never waits for the GPU."""
    if not may_unmap_unasked(state):
        return
    lock(&state.lock)
    cdef bint by_age = state.releases_idle
    cdef bint from_host = state.overflowed and not is_overflowing(state)
    cdef bint must_ask = (by_age or from_host) and (has_unreclaimed(state, by_age) or load(&arena._deferred))
    cdef bint is_quiet = state.detours & TIMER_ASKS
    if must_ask:
        state.detours |= TIMER_ASKS
    unlock(&state.lock)
    if must_ask and is_quiet and now() >= state.last_query + SECONDS_BETWEEN_QUERIES:
        state.last_query = now()
        usleep(SETTLE_MICROSECONDS)
        drain(arena, UNATTENDED)
        reclaim(state, QUERIES_ONLY, True)
    if not by_age and not from_host:
        return
    cdef Region* region = &state.region
    cdef size_t given = 0
    with nogil:
        reclaim(state, NO_DRIVER, True)
        while region != NULL:
            if by_age:
                give_back(region, pick_old(region))
            if from_host:
                give_back_idle(region, OVERFLOW, &given)
            region = region_after(region)


cdef Block* pick_old(Region* region) noexcept nogil:
    """A busy stream's block may never become idle as a whole, so its pages are judged one by one."""
    cdef State* state = region.state
    cdef Walk walk = Walk(0, True, False, 0)
    cdef Quota quota = new_quota(SIZE_MAX, SIZE_MAX)
    cdef Block* picked = NULL
    cdef Block* more
    cdef Block* block
    lock(&state.lock)
    cdef StreamList* freed = NULL
    if state.releases_idle:
        quota.used_before = now() - state.release_after
        picked = pick_idle(region, &region.heap.idle, &quota, &walk)
        freed = <StreamList*>table_after(&region.lists, NULL)
    while freed != NULL:
        if freed.tier == NATIVE and not freed.timeline.flags & MANUAL:
            quota.used_by = passed_epoch(freed.timeline.gate)
            more = pick_idle(region, all_blocks(region, freed), &quota, &walk)
            while more != NULL:
                block, more = more, more.next
                block.next, picked = picked, block
        freed = <StreamList*>table_after(&region.lists, &freed.entry)
    unlock(&state.lock)
    return picked
