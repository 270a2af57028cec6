"""The last resort of a request: a place that is on the device as far as it can be, and on the host beyond."""

from libc.stdint cimport SIZE_MAX

from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.grow cimport Job, add_pages, learn_ceiling, new_job
from cymempool._allocators.arena.heap cimport (
    GRANULE,
    NATIVE,
    OVERFLOW,
    Heap,
    heap_free,
    idle_set,
    stock_records,
    zone_of,
)
from cymempool._allocators.arena.page_table cimport map_host_pages
from cymempool._allocators.arena.placement cimport Plan, claim, claim_unmapped, find_place
from cymempool._allocators.arena.shrink cimport Quota, give_back_any, new_quota
from cymempool._allocators.arena.state cimport State, StreamList, wait_for_moves
from cymempool._allocators.arena.stream_lists cimport blocks_of, find_list_in
from cymempool._base.bits cimport round_down
from cymempool._base.clock cimport now
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport AT_LIMIT, NO_HOST_MEMORY, NO_MEMORY, NO_RECORDS, OK
from cymempool._core.backend cimport Counters


cdef extern from * nogil:
    """
    static __thread int cym_is_barred;
    """
    int is_thread_barred "cym_is_barred"


cdef void bar_overflow(int is_barred) noexcept nogil:
    """Have this thread's requests fail instead, while its library only asks to see what fits."""
    global is_thread_barred
    is_thread_barred = is_barred


cdef Status alloc_overflowing(Region* region, Request* request, Block** block) noexcept nogil:
    """Call it once `arena_alloc_slow` has failed, which has reserved the addresses."""
    cdef State* state = region.state
    cdef Job job = new_job(region, request, Counters(0, 0, 0, 0))
    cdef Plan* plan = &job.plan
    cdef int tier_to_move = NATIVE
    plan.zone = zone_of(plan.size)
    plan.walk.is_exhaustive = True
    lock(&state.lock)
    cdef Status status = learn_ceiling(&job)
    while status == OK:
        if wait_for_moves(state):
            status = learn_ceiling(&job)
        elif not stock_records(plan.heap):
            status = NO_RECORDS
        elif is_thread_barred or not plan_with_host(&job):
            status = refusal(&job)
        elif not plan.cost:
            block[0] = claim(plan)
            if plan.on_host:
                state.last_overflow = now()
            break
        elif plan.cost > plan.room and tier_to_move <= OVERFLOW and may_unmap_unasked(state):
            status = move_idle_pages(&job, tier_to_move)
            tier_to_move += 1
        elif state.overflowed + plan.cost > state.overflow + plan.room and plan.cost > plan.room:
            status = refusal(&job)
        elif not plan.room:
            status = add_host_pages(&job)
        else:
            status = add_pages(&job, plan.room)
            if status == NO_MEMORY:  # Another process was quicker.
                status, job.ceiling = OK, state.reserved
    if status == NO_HOST_MEMORY:
        status = refusal(&job)
    unlock(&state.lock)
    return status


cdef inline Status refusal(Job* job) noexcept nogil:
    return AT_LIMIT if job.state.limit < job.ceiling else NO_MEMORY


cdef bint plan_with_host(Job* job) noexcept nogil:
    cdef Plan* plan = &job.plan
    cdef StreamList* freed = find_list_in(job.region, job.request.timeline, OVERFLOW)
    cdef size_t ceiling = min(job.ceiling, job.state.limit)
    plan.own = blocks_of(job.region, job.request.timeline)
    plan.idle_on_host = idle_set(plan.heap, OVERFLOW)
    plan.own_on_host = &freed.blocks if freed != NULL else NULL
    plan.room = round_down(ceiling - min(ceiling, <size_t>job.state.reserved), GRANULE)
    find_place(plan, NULL, True)
    return plan.first != NULL


cdef Status move_idle_pages(Job* job, int tier) noexcept nogil:
    """Unmap idle pages outside the place, so that as many can be had inside it."""
    cdef Quota quota = new_quota(job.plan.cost - job.plan.room, SIZE_MAX)
    quota.spared_from, quota.spared_to = job.plan.address, job.plan.address + job.plan.size
    unlock(&job.state.lock)
    cdef Status status = give_back_any(job.state, NULL, tier, &quota, &job.plan.walk)
    lock(&job.state.lock)
    return status


cdef Status add_host_pages(Job* job) noexcept nogil:
    """The pages are counted before they are had, so that two threads cannot pass the bound together."""
    cdef State* state = job.state
    cdef Heap* heap = job.plan.heap
    cdef Block* stretch = claim_unmapped(&job.plan, SIZE_MAX)
    state.overflowed += stretch.size
    state.last_overflow = now()
    state.in_transit += 1
    unlock(&state.lock)
    cdef Status status = map_host_pages(&state.pages, stretch.address, stretch.size)
    lock(&state.lock)
    state.in_transit -= 1
    if status != OK:
        state.overflowed -= stretch.size
    heap_free(heap, idle_set(heap, OVERFLOW) if status == OK else &heap.unmapped, stretch, 0)
    return status
