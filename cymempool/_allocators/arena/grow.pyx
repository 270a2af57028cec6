"""The arena's slow path: reclaim, then grow or make a span, then move idle pages to where they are needed."""

from libc.stdint cimport SIZE_MAX, uintptr_t
from libc.string cimport memset

from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.fit cimport choose, cut_from
from cymempool._allocators.arena.heap cimport (
    GRANULE,
    LARGE,
    NATIVE,
    SMALL,
    UNIT,
    FreeSet,
    Heap,
    add_range,
    end_of,
    first_of,
    heap_free,
    listed_after,
    stock_records,
    zone_of,
)
from cymempool._allocators.arena.page_table cimport Range, first_range_size, map_pages, reserve_range
from cymempool._allocators.arena.placement cimport claim, claim_unmapped, find_place
from cymempool._allocators.arena.shrink cimport (
    Quota,
    give_back,
    give_back_any,
    new_quota,
    pending_in_arena,
    pick_idle,
    shrink_to,
)
from cymempool._allocators.arena.sizing cimport (
    note_growth,
    page_size_for,
    shared_slab_size,
    should_split_last_granule,
)
from cymempool._allocators.arena.span_fit cimport note_need, span_in_place_of, span_older_than, take_span
from cymempool._allocators.arena.spans cimport (
    is_too_loose,
    lacking_for_span,
    make_span,
    vacate_pieces,
)
from cymempool._allocators.arena.state cimport (
    Span,
    StreamList,
    has_slabs,
    is_overflowing,
    is_span,
    wait_for_moves,
)
from cymempool._allocators.arena.stream_lists cimport (
    all_blocks,
    blocks_of,
    has_other_lists,
    list_if_alone,
    reclaim,
    reclaim_for,
)
from cymempool._base.atomic cimport load, store
from cymempool._base.bits cimport lowest_bit, round_down, round_up
from cymempool._base.clock cimport now
from cymempool._base.lock cimport lock, unlock
from cymempool._base.records cimport drop_record, new_record
from cymempool._base.status cimport AT_LIMIT, NO_ADDRESS_SPACE, NO_MEMORY, NO_RECORDS, OK, is_out_of_memory
from cymempool._base.table cimport table_after
from cymempool._core.backend cimport COULD_OVERFLOW, IS_OVERFLOWING, MUST_OVERFLOW
from cymempool._driver.device cimport HOST, device_room
from cymempool._streams.progress cimport BEFORE_GROWTH, EAGER, ROUTINE


cdef size_t SAVING_FRACTION = 200  # of the reserved bytes: what a span must save while there is room

# Asking the driver for the device's free memory takes as long as mapping a page. So in a burst of growth the
# last answer stands for a quarter of that memory, for less time than others need to use up the rest.
cdef double CEILING_LASTS_SECONDS = 1e-3
cdef size_t LEAST_LASTING_ROOM = <size_t>32 << 30

cdef size_t LARGEST_FIRST_SMALL_RANGE = 1 << 30
cdef size_t RANGE_PER_LIMIT = 8

# Even a GPU that keeps up is some microseconds behind. Growth can wait as long as a page takes to map.
cdef double SPIN_SECONDS = 60e-6


cdef Job new_job(Region* region, Request* request, Counters usage) noexcept nogil:
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.state, job.region, job.request, job.usage = region.state, region, request, usage
    job.plan.heap = &region.heap
    job.plan.size = round_up(request.size, UNIT)
    job.plan.alignment = request.alignment
    forget_ceiling(&job)
    return job


cdef Status arena_alloc_slow(Region* region, Request* request, Counters usage, Block** block) noexcept nogil:
    cdef State* state = region.state
    cdef Job job = new_job(region, request, usage)
    cdef size_t awake = usage.used - min(usage.used, load(&state.asleep))
    # The statistics' peak would not do: it outlasts a trim, and the program can reset it.
    job.most_live = max(min(load(&state.most_live), load(&state.reserved)), awake + request.size)
    job.spared = group_to_spare(state, request, job.most_live)
    reclaim_for(region, request.timeline, job.spared, ROUTINE, 0)

    lock(&state.lock)
    cdef size_t limit = state.limit
    if state.reserved > limit and may_unmap_unasked(state):  # It was lowered while this memory was in use.
        unlock(&state.lock)
        shrink_to(state, limit, True, False)
        lock(&state.lock)
    cdef Status status = search_both_zones(&job, block)
    if is_out_of_memory(status) and job.plan.walk.was_cut_short and not job.is_hopeless:
        job.plan.walk.is_exhaustive = True
        status = try_harder(&job) or search_both_zones(&job, block)
    if is_out_of_memory(status):
        request.pending |= pending_in_arena(state)
        if state.overflow and is_overflowing(state):
            request.overflow = MUST_OVERFLOW if lacks_pages(&job) else IS_OVERFLOWING
        elif state.overflow:
            request.overflow = COULD_OVERFLOW
    if status == OK:
        store(&state.most_live, job.most_live)
    if job.has_grown and job.plan.zone == LARGE:
        note_growth(region, job.plan.size)
    cdef bint is_in_span = status == OK and is_span(block[0])
    unlock(&state.lock)
    if is_in_span:
        vacate_pieces(<Span*>block[0])
    return status


cdef Timeline* group_to_spare(State* state, Request* request, size_t most_live) noexcept nogil:
    """The library, if any, whose streams are not to take one another's blocks unless memory is short.

    Its blocks come free only as the slowest of its streams moves on. Handed over piecemeal, they break up the
    large blocks that their stream is about to need again, which costs more memory than the sharing saves. So
    they stay until the arena is much larger than the live bytes have been.
    """
    cdef Timeline* gate = request.timeline.gate
    cdef bint is_lean = load(&state.reserved) + request.size <= most_live + most_live // 2
    return gate if is_lean and gate != request.timeline else NULL


cdef void forget_ceiling(Job* job) noexcept nogil:
    job.knows_ceiling = has_slabs(job.state) or job.state.pages.backing.device == HOST
    job.is_hopeless = False
    job.ceiling = SIZE_MAX


cdef Status search_both_zones(Job* job, Block** block) noexcept nogil:
    job.plan.zone = zone_of(job.plan.size)
    cdef Status status = search(job, block)
    if not is_out_of_memory(status):
        return status
    # As a last resort the zones mix: the other may have part of a page to spare.
    job.plan.zone = not job.plan.zone
    if (has_slabs(job.state) or job.region.address_space[job.plan.zone]) and search(job, block) == OK:
        return OK
    return status


cdef Status search(Job* job, Block** block) noexcept nogil:
    """Each step starts and ends under the lock, and leaves it for its slow part.

    Other threads may take what a step has gained, so the search starts again after each.
    """
    cdef Status status = OK
    while status == OK:
        if wait_for_moves(job.state):
            job.fresh = NULL
            forget_ceiling(job)
        if not stock_records(job.plan.heap):
            return NO_RECORDS
        block[0] = find_backed(job)
        if block[0] != NULL:
            break
        status = make_room(job)
    return status


cdef Block* find_backed(Job* job) noexcept nogil:
    """Claim a place that needs no new memory, or leave the cheapest other place in the plan."""
    cdef Plan* plan = &job.plan
    cdef Block* hint = job.fresh
    job.fresh = NULL
    plan.own = blocks_of(job.region, job.request.timeline)
    cdef Span* span
    cdef Block* block = NULL
    if hint == NULL:
        block = choose(plan.heap, plan.own, plan.zone, plan.size, plan.alignment)
    if block != NULL:
        span = span_in_place_of(job.region, plan.own, block, plan.size, plan.alignment)
        if span != NULL and take_span(span, plan.size):
            return &span.block
        return cut_from(plan.heap, block, plan.size, plan.alignment)
    find_place(plan, hint, job.effort != GROW)
    cdef bint is_backed = plan.first != NULL and plan.cost == 0
    cdef uintptr_t end = plan.address + plan.size if is_backed else SIZE_MAX
    span = span_older_than(job.region, plan.own, end, plan.size, plan.alignment)
    if span != NULL and take_span(span, plan.size):
        if not is_backed:
            note_need(span, plan.size)
        return &span.block
    return claim(plan) if is_backed else NULL


cdef Status make_room(Job* job) noexcept nogil:
    """Take one step toward a place for the request."""
    cdef State* state = job.state
    cdef Plan* plan = &job.plan
    cdef Status status
    if plan.first == NULL and not has_slabs(state):
        status = add_addresses(job)
        return try_harder(job) if status == NO_ADDRESS_SPACE and job.effort == GROW else status
    if not job.has_spun and has_other_lists(job.region, job.request.timeline):
        return spin_for_other_streams(job)
    if not job.knows_ceiling:
        return learn_ceiling(job)

    cdef size_t cost = slab_needed(job) if has_slabs(state) else plan.cost
    cdef size_t ceiling = min(job.ceiling, state.limit)
    cdef size_t room = ceiling - min(ceiling, <size_t>state.reserved)
    cdef size_t growth = growth_with_span(job, cost, room)
    if growth == 0:
        return add_span(job)
    if growth <= room:
        if has_slabs(state):
            status = add_slab(job, cost, room)
        elif growth == cost and should_split_last_granule(job.region, plan, growth):
            status = add_pages(job, growth - GRANULE)
        else:
            status = add_pages(job, growth)
        if status != NO_MEMORY:
            return status
        if job.effort == GROW:
            return try_harder(job)
        job.ceiling = min(job.ceiling, state.reserved)
        return OK
    if job.is_hopeless:
        return NO_MEMORY
    if job.effort == GROW:
        return try_harder(job)
    if state.overflow and lacks_pages(job):  # The pages would only have to be mapped again.
        return AT_LIMIT if state.reserved + cost > state.limit else NO_MEMORY
    return evict(job, cost, state.reserved + cost - ceiling)


cdef size_t growth_with_span(Job* job, size_t cost, size_t room) noexcept nogil:
    """The bytes to add for a span that is worth making, or else `cost`."""
    cdef State* state = job.state
    cdef Plan* plan = &job.plan
    if not state.makes_spans or job.is_done_with_spans or plan.alignment > GRANULE:
        return cost
    if plan.zone != LARGE or zone_of(plan.size) != LARGE:
        return cost
    cdef size_t least_saving = max(state.reserved // SAVING_FRACTION, <size_t>GRANULE)
    if cost + least_saving > room:  # The last of the room is left for small blocks, which spans cannot serve.
        least_saving = GRANULE
    elif cost < least_saving or not is_too_loose(state, job.usage, job.most_live, cost):
        return cost
    cdef size_t growth = round_up(lacking_for_span(job.region, plan), GRANULE)
    if growth + least_saving > cost:
        return cost
    job.top = job.top or plan.unmapped.address
    return growth


cdef Status add_span(Job* job) noexcept nogil:
    """One that is refused addresses or memory is done without."""
    cdef Plan* plan = &job.plan
    job.is_done_with_spans = True
    unlock(&job.state.lock)
    cdef Status status = make_span(job.region, job.request.timeline, plan.size, plan.alignment, job.top)
    lock(&job.state.lock)
    return OK if is_out_of_memory(status) else status


cdef size_t granules_in(FreeSet* blocks) noexcept nogil:
    cdef size_t total = 0
    cdef Block* block
    cdef int zone
    for zone in range(2):
        block = first_of(blocks, zone, GRANULE)
        while block != NULL:
            total += round_down(end_of(block), GRANULE) - round_up(block.address, GRANULE)
            block = listed_after(block)
    return total


cdef bint lacks_pages(Job* job) noexcept nogil:
    """Whether all the device's free pages, wherever they are and once they are idle, are too few."""
    cdef size_t ceiling = min(job.ceiling, job.state.limit)
    cdef size_t free = ceiling - min(ceiling, <size_t>job.state.reserved)
    cdef Region* region = &job.state.region
    cdef StreamList* freed
    while region != NULL and free < job.plan.size:
        free += granules_in(&region.heap.idle)
        freed = <StreamList*>table_after(&region.lists, NULL)
        while freed != NULL:
            free += granules_in(&freed.blocks) if freed.tier == NATIVE else 0
            freed = <StreamList*>table_after(&region.lists, &freed.entry)
        region = region.next
    return free < job.plan.size


cdef inline size_t whole_granules(Plan* plan, size_t start_alignment) noexcept nogil:
    """Enough for the request, in memory whose start is aligned that far."""
    return round_up(plan.size + plan.alignment - min(plan.alignment, start_alignment), GRANULE)


cdef inline size_t slab_needed(Job* job) noexcept nogil:
    """The next slab is expected to be aligned like the others. If it is not, the search goes on."""
    return whole_granules(&job.plan, <size_t>1 << lowest_bit(job.state.slab_bits | GRANULE))


cdef Status spin_for_other_streams(Job* job) noexcept nogil:
    job.has_spun = True
    unlock(&job.state.lock)
    reclaim_for(job.region, job.request.timeline, job.spared, BEFORE_GROWTH, SPIN_SECONDS)
    lock(&job.state.lock)
    return OK


cdef Status try_harder(Job* job) noexcept nogil:
    job.effort = MOVE
    unlock(&job.state.lock)
    job.plan.walk.was_cut_short |= not reclaim(job.state, EAGER, job.plan.walk.is_exhaustive)
    lock(&job.state.lock)
    return OK


cdef Status evict(Job* job, size_t cost, size_t shortfall) noexcept nogil:
    cdef State* state = job.state
    cdef Quota quota = new_quota(shortfall, SIZE_MAX)
    job.is_done_with_spans |= job.has_grown  # Otherwise pages could be added for one and evicted for ever.
    if job.effort == MOVE and job.plan.first != NULL:
        quota.spared_from = job.plan.address
        quota.spared_to = job.plan.address + job.plan.size
    cdef Status status
    cdef bint may_unmap = may_unmap_unasked(state)
    cdef Block* picked = NULL
    if may_unmap:
        picked = pick_idle(job.region, &job.region.heap.idle, &quota, &job.plan.walk)
    if may_unmap and picked == NULL and state.named.count:
        unlock(&state.lock)
        status = give_back_any(state, job.region, NATIVE, &quota, &job.plan.walk)
        lock(&state.lock)
        if status != OK or quota.wanted != shortfall:
            return status
    if picked == NULL:
        if job.effort == CLEAR:
            return AT_LIMIT if state.reserved + cost > state.limit else NO_MEMORY
        job.effort = CLEAR
        return OK
    unlock(&state.lock)
    status = give_back(job.region, picked)
    lock(&state.lock)
    return status


cdef Status learn_ceiling(Job* job) noexcept nogil:
    """Growth must leave the headroom free. Moving pages takes none, so it is allowed even without."""
    cdef State* state = job.state
    cdef size_t room = 0, most = whole_granules(&job.plan, UNIT) + GRANULE
    cdef double time = now()
    job.knows_ceiling = True
    if time < state.room_lasts_until and state.reserved + most + state.headroom <= state.safe_ceiling:
        job.ceiling = state.safe_ceiling
        return OK
    unlock(&state.lock)
    cdef Status status = device_room(state.pages.backing.device, &room)
    lock(&state.lock)
    state.room_lasts_until = time + CEILING_LASTS_SECONDS if room >= LEAST_LASTING_ROOM else 0
    state.safe_ceiling = state.reserved + room // 4
    job.ceiling = state.reserved + room - min(room, state.headroom)
    job.is_hopeless = job.usage.used + job.request.size > job.ceiling + state.asleep + state.overflowed
    return status


cdef Status add_addresses(Job* job) noexcept nogil:
    cdef State* state = job.state
    cdef Region* region = job.region
    cdef int zone = job.plan.zone
    cdef size_t least = whole_granules(&job.plan, UNIT)
    cdef size_t wanted = first_range_size()
    if zone == SMALL:
        wanted = min(wanted, LARGEST_FIRST_SMALL_RANGE)
    if state.limit < wanted // RANGE_PER_LIMIT:
        wanted = round_up(state.limit * RANGE_PER_LIMIT, GRANULE)
    wanted = max(max(wanted, region.address_space[zone]), least)
    cdef Range* made = NULL
    unlock(&state.lock)
    cdef Status status = reserve_range(&state.pages, wanted, least, &made)
    lock(&state.lock)
    if status != OK or not stock_records(&region.heap):
        return status or NO_RECORDS
    made.region = region
    job.fresh = add_range(&region.heap, &region.heap.unmapped, zone, made.base, made.size)
    region.address_space[zone] += made.size
    return OK


cdef Status map_counted(Job* job, uintptr_t* address, size_t size, size_t page_size) noexcept nogil:
    """The memory is counted before it is had, so that two threads cannot pass the limit together."""
    cdef State* state = job.state
    store(&state.reserved, state.reserved + size)
    # Not for a slab: its upstream asks this arena too what is on its way, and would wait for itself.
    state.in_transit += not has_slabs(state)
    unlock(&state.lock)
    cdef Status status = map_pages(&state.pages, job.request, address, size, page_size)
    lock(&state.lock)
    state.in_transit -= not has_slabs(state)
    if status == OK:
        store(&state.peak_reserved, max(state.peak_reserved, state.reserved))
    else:
        store(&state.reserved, state.reserved - size)
    return status


cdef Status add_pages(Job* job, size_t most) noexcept nogil:
    cdef Heap* heap = job.plan.heap
    cdef Block* stretch = claim_unmapped(&job.plan, most)
    cdef uintptr_t address = stretch.address
    cdef Status status = map_counted(job, &address, stretch.size, page_size_for(job.state, stretch.size))
    if status != OK:
        heap_free(heap, &heap.unmapped, stretch, 0)
        return status
    # What a lone stream leaves of the pages would otherwise never merge with what it frees around them.
    cdef StreamList* own = list_if_alone(job.region, job.request.timeline) if job.plan.zone == LARGE else NULL
    if own != NULL:
        job.fresh = heap_free(heap, all_blocks(job.region, own), stretch, own.newest)
    else:
        job.fresh = heap_free(heap, &heap.idle, stretch, 0)
    job.has_grown = True
    return OK


cdef Status add_slab(Job* job, size_t needed, size_t room) noexcept nogil:
    cdef Heap* heap = job.plan.heap
    cdef size_t size = needed
    if job.effort == GROW and job.plan.zone != SMALL:
        size = max(needed, shared_slab_size(job.state, job.usage.used, room))
    # The record is taken first, as there would be no good way back if malloc failed afterwards.
    cdef void* record = new_record(&heap.records)
    cdef uintptr_t address = 0
    cdef Status status = map_counted(job, &address, size, size)
    drop_record(&heap.records, record)
    if status == OK:
        job.state.slab_bits |= address
        job.fresh = add_range(heap, &heap.idle, job.plan.zone, address, size)
    return status
