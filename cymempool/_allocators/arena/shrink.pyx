"""Giving idle pages and slabs back: some for a trim or to make room, and all of them when the arena goes."""

from cpython.ref cimport Py_DECREF
from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport free

from cymempool._allocators.arena.backing cimport RESIDENT, Page
from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.heap cimport (
    ASLEEP,
    GRANULE,
    NATIVE,
    OVERFLOW,
    carve,
    end_of,
    heap_free,
    idle_set,
    stock_records,
    walk_after,
    walk_from,
)
from cymempool._allocators.arena.host_pages cimport destroy_leaving, dismiss_kept
from cymempool._allocators.arena.page_table cimport (
    Change,
    begin_change,
    destroy_page_table,
    end_change,
    page_at,
    remove_mapping,
)
from cymempool._allocators.arena.regions cimport region_after
from cymempool._allocators.arena.spans cimport cut_spans_at, forget_spans, is_held_by_a_span
from cymempool._allocators.arena.state cimport has_slabs, is_ordinary_host_memory
from cymempool._allocators.arena.stream_lists cimport pending_in, reclaim
from cymempool._allocators.arena.tiers cimport count_page, tier_of
from cymempool._base.bits cimport round_up
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.lock cimport lock, stop_guarding, unlock
from cymempool._base.records cimport drop_record, free_records
from cymempool._base.status cimport OK, SHARED
from cymempool._core.backend cimport MAY_RUN_PYTHON, Backend
from cymempool._core.deferred cimport DeferredOp, Drain, defer, keep_alive
from cymempool._core.shrinkers cimport release_shrinker
from cymempool._driver.cuda cimport driver_status
from cymempool._streams.progress cimport EAGER, ROUTINE, new_poll


cdef size_t HOLDS_A_PAGE = 64 << 20  # It holds one of the first size, however it lies. Only a hint.


cdef Block* pick_idle(Region* region, FreeSet* blocks, Quota* quota, Walk* walk) noexcept nogil:
    """Under the lock: make whole idle pages live, and return them as a list for `give_back`.

    Smaller blocks go first, as the large ones are the hardest to come by again.
    """
    cdef Block* picked = NULL
    cdef Block* block
    cdef Block* following
    cdef int zone
    walk.likely_size = HOLDS_A_PAGE
    for zone in range(2):
        block = walk_from(walk, blocks, zone, GRANULE)
        while block != NULL and quota.wanted:
            following = walk_after(walk, block)
            pick_pages(region, block, quota, &picked)
            block = following
    return picked


cdef void pick_pages(Region* region, Block* block, Quota* quota, Block** picked) noexcept nogil:
    cdef uintptr_t end = end_of(block)
    cdef uintptr_t address = block.address if has_slabs(region.state) else round_up(block.address, GRANULE)
    cdef Page* page
    while address + GRANULE <= end and quota.wanted:
        page = page_at(&region.state.pages, address)
        if page != NULL and address + page.size <= end and may_pick(page, address, quota):
            if not stock_records(&region.heap):
                return
            block = carve(&region.heap, block, address, page.size)
            block.next, picked[0] = picked[0], block
            quota.wanted -= min(quota.wanted, page.size)
            quota.most -= page.size
            region.state.in_transit += 1
            block = block.after
        address += page.size if page != NULL else GRANULE


cdef inline bint may_pick(Page* page, uintptr_t address, Quota* quota) noexcept nogil:
    if page.pins or page.state != RESIDENT or page.size > quota.most or is_held_by_a_span(page):
        return False
    if page.used_at > quota.used_before or page.used_in > quota.used_by:
        return False
    return address + page.size <= quota.spared_from or address >= quota.spared_to


cdef Status give_back(Region* region, Block* picked) noexcept nogil:
    """Outside the lock. A page that cannot be unmapped is idle again, and its error is returned."""
    cdef State* state = region.state
    cdef Status first_error = OK
    cdef Status status
    cdef Block* block
    cdef Page page
    cdef Change change
    cdef void* dropped = drop_gil() if picked != NULL else NULL
    while picked != NULL:
        block, picked = picked, picked.next
        lock(&state.lock)
        page = page_at(&state.pages, block.address)[0]
        unlock(&state.lock)
        status = begin_change(&state.pages, &change)
        if status == OK:
            status = cut_spans_at(state, block.address) or remove_mapping(&state.pages, block.address)
            status = end_change(&state.pages, &change, status)
        if status != SHARED:  # That only says that a span was pinned after the page was picked.
            first_error = first_error or status
        lock(&state.lock)
        state.in_transit -= 1
        if status == OK:
            count_page(state, &page, -1)
        if status == OK and has_slabs(state):  # Its addresses have gone with it.
            drop_record(&region.heap.records, block)
        elif status == OK:
            heap_free(&region.heap, &region.heap.unmapped, block, 0)
        else:
            heap_free(&region.heap, idle_set(&region.heap, tier_of(state, &page)), block, 0)
        unlock(&state.lock)
    retake_gil(dropped)
    return first_error


cdef Status give_back_quota(Region* region, int tier, Quota* quota, Walk* walk) noexcept nogil:
    lock(&region.state.lock)
    cdef Block* picked = pick_idle(region, idle_set(&region.heap, tier), quota, walk)
    unlock(&region.state.lock)
    return give_back(region, picked)


cdef Status give_back_idle(Region* region, int tier, size_t* given) noexcept nogil:
    """Give back all of a region's idle pages of one tier, and add their bytes to `given`."""
    cdef Walk walk = Walk(0, True, False, 0)
    cdef Quota quota = new_quota(SIZE_MAX, SIZE_MAX)
    cdef Status status = give_back_quota(region, tier, &quota, &walk)
    given[0] += SIZE_MAX - quota.most
    return status


cdef Status give_back_any(State* state, Region* spared, int tier, Quota* quota, Walk* walk) noexcept nogil:
    """Give back idle pages of one tier, from every region but one, which may be NULL."""
    cdef Region* region = &state.region
    cdef Status status = OK
    while region != NULL and quota.wanted and status == OK:
        if region != spared:
            status = give_back_quota(region, tier, quota, walk)
        region = region_after(region)
    return status


cdef Status trim_host(State* state) noexcept nogil:
    """Give back every host page that stands in for nothing live."""
    cdef Walk walk = Walk(0, True, False, 0)
    cdef Quota quota = new_quota(SIZE_MAX, SIZE_MAX)
    cdef Status status = give_back_any(state, NULL, OVERFLOW, &quota, &walk)
    status = status or give_back_any(state, NULL, ASLEEP, &quota, &walk)
    dismiss_kept(&state.pages.host, SIZE_MAX)
    destroy_leaving(&state.pages.host, SIZE_MAX)
    return status


cdef Pending pending_in_arena(State* state) noexcept nogil:
    """Under the lock."""
    cdef Pending pending = 0
    cdef Region* region = &state.region
    while region != NULL:
        pending |= pending_in(region)
        region = region.next
    return pending


cdef Status shrink_to(State* state, size_t size, bint may_go_below, bint everything) noexcept nogil:
    """Give back what is idle beyond `size` reserved bytes. Pages are whole, so it may miss either way.

    Without `everything` it takes a bounded time, and may overlook some.
    """
    cdef Walk walk = Walk(0, everything, False, 0)
    reclaim(state, EAGER if everything else ROUTINE, everything)
    lock(&state.lock)
    cdef size_t excess = state.reserved - min(<size_t>state.reserved, size)
    cdef Quota quota = new_quota(excess, SIZE_MAX if may_go_below else excess)
    unlock(&state.lock)
    return give_back_any(state, NULL, NATIVE, &quota, &walk)


cdef inline bint has_lost_driver(State* state) noexcept nogil:
    """After a fork or at exit the driver's pages are not ours to touch, nor is their lock."""
    return state.pages.backing.from_driver and driver_status()


cdef Pending trim_arena(Shrinker* shrinker) noexcept nogil:
    cdef State* state = <State*>shrinker
    if not may_unmap_unasked(state):
        return 0  # Its pending frees are not worth a wait either.
    if not has_lost_driver(state):
        shrink_to(state, 0, True, True)
    lock(&state.lock)
    cdef Pending pending = pending_in_arena(state)
    unlock(&state.lock)
    return pending


cdef void retire(State* state) noexcept:
    """Give up the Python object's reference. Pages under leaked raw allocations stay mapped."""
    cdef Drain context = Drain(new_poll(EAGER), MAY_RUN_PYTHON, NULL)
    state.retirement = DeferredOp(NULL, state, state.shrinker.device, 0, try_to_retire)
    if not has_lost_driver(state) and not try_to_retire(&state.retirement, &context):
        defer(&state.retirement)


cdef bint try_to_retire(DeferredOp* op, Drain* context) noexcept nogil:
    cdef State* state = <State*>op.subject
    op.waits_for = 0
    if has_lost_driver(state):
        return False
    cdef Status status = shrink_to(state, 0, True, True) or trim_host(state)
    cdef Region* region = &state.region
    lock(&state.lock)
    op.waits_for = pending_in_arena(state)
    while region != NULL and not region.lists.count:
        region = region.next
    cdef bint is_done = status == OK and not op.waits_for and region == NULL
    is_done &= not state.pages.host.leaving.size
    cdef bint has_pages = state.pages.mappings.count != 0
    unlock(&state.lock)
    if not is_done or (has_slabs(state) and not context.rights & MAY_RUN_PYTHON):
        return False
    if has_slabs(state) and not has_pages:
        with gil:
            keep_alive(<Backend>state.pages.backing.upstream)
            Py_DECREF(<object>state.pages.backing.upstream)
    release_shrinker(&state.shrinker)
    return True


cdef void destroy_state(Shrinker* shrinker) noexcept nogil:
    cdef State* state = <State*>shrinker
    cdef Region* region = &state.region
    cdef Region* following
    cdef int index
    stop_guarding(&state.lock)
    if is_ordinary_host_memory(state):
        stop_guarding(&state.pages.driver_lock)
    destroy_page_table(&state.pages)
    while region != NULL:
        following = region.next
        forget_spans(region)
        free_records(&region.heap.records)
        free(region.lists.buckets)
        if region != &state.region:
            free(region)
        region = following
    for index in range(state.spare_count):
        free(state.spare_lists[index])
    free(state.named.buckets)
    free(state)
