"""Reclaiming: moving freed blocks out of their streams' lists once the work before them has finished."""

from libc.stdlib cimport calloc, free

from cymempool._allocators.arena.heap cimport epoch_of, first_of, idle_set, is_empty, listed_after, unlist
from cymempool._allocators.arena.regions cimport region_after
from cymempool._allocators.arena.state cimport FEW_LISTS, SPARE_LISTS, Ring
from cymempool._base.clock cimport now
from cymempool._base.lock cimport lock, unlock
from cymempool._base.table cimport table_after, table_insert, table_remove
from cymempool._streams.progress cimport EAGER, Poll, has_passed, new_poll, pending_on
from cymempool._streams.timeline cimport (
    MANUAL,
    PENDING_WORK,
    graphs_gone,
    is_closed,
    passed_epoch,
    release,
    retain,
)


cdef enum:
    BATCH = 32  # A routine reclaim visits so many lists, and the next one goes on from there.

cdef struct Question:
    Timeline* timeline  # retained
    int tier
    uint64_t epoch
    StreamList* emptied


# One run over some of a region's lists.
cdef struct Visit:
    Poll poll
    Timeline* spared  # a group whose open streams keep their blocks, or NULL
    bint is_waiting   # Some other list still has blocks.


cdef inline Ring* ring_for(Region* region, StreamList* freed) noexcept nogil:
    if freed.tier != NATIVE:
        return &region.away
    return &region.graphs if freed.timeline.flags & MANUAL else &region.streams


cdef StreamList* add_list(Region* region, Timeline* timeline, int tier) noexcept nogil:
    cdef State* state = region.state
    cdef StreamList* made
    if state.spare_count:
        state.spare_count -= 1
        made = state.spare_lists[state.spare_count]
        made.newest = made.swept = 0
    else:
        made = <StreamList*>calloc(1, sizeof(StreamList))
        if made == NULL:
            return NULL
    made.entry.key, made.tier = <size_t>timeline + tier, tier
    made.timeline = retain(timeline)
    table_insert(&region.lists, &made.entry)
    cdef Ring* ring = ring_for(region, made)
    if ring.first == NULL:
        ring.first = made.previous = made
    made.next, made.previous = ring.first, ring.first.previous
    made.previous.next = made
    made.next.previous = made
    ring.count += 1
    return made


cdef StreamList* remove_list(Region* region, StreamList* emptied) noexcept nogil:
    """Return the list if the caller is to free it. Its timeline is the caller's to release."""
    cdef State* state = region.state
    cdef Ring* ring = ring_for(region, emptied)
    table_remove(&region.lists, &emptied.entry)
    region.last_list = NULL
    emptied.previous.next = emptied.next
    emptied.next.previous = emptied.previous
    ring.count -= 1
    if ring.first == emptied:
        ring.first = emptied.next if ring.count else NULL
    if state.spare_count == SPARE_LISTS:
        return emptied
    state.spare_lists[state.spare_count] = emptied
    state.spare_count += 1
    return NULL


cdef inline bint are_graphs_due(Region* region) noexcept nogil:
    """The graphs' lists are visited once enough graphs have gone to pay for that."""
    return 0 < region.graphs.count <= (load(&graphs_gone) - region.graphs_seen) * FEW_LISTS


cdef bint has_other_lists(Region* region, Timeline* asking) noexcept nogil:
    """Whether reclaiming could give a stream more than it can use already."""
    cdef bint has_own = not asking.flags & MANUAL and find_list(region, asking) != NULL
    return region.streams.count > has_own or are_graphs_due(region)


cdef StreamList* list_if_alone(Region* region, Timeline* timeline) noexcept nogil:
    """A stream's list, if it has one and no other stream has."""
    return find_list(region, timeline) if region.streams.count == 1 and not timeline.flags & MANUAL else NULL


cdef bint reclaim(State* state, int thrift, bint everything) noexcept nogil:
    """Make idle what has finished. Takes the lock, and never waits. False if it left some lists out."""
    cdef Visit visit = Visit(new_poll(thrift), NULL, False)
    cdef Region* region = &state.region
    cdef bint is_whole = True
    while region != NULL:
        is_whole &= visit_lists(region, &visit, everything)
        region = region_after(region)
    return is_whole


cdef bint visit_lists(Region* region, Visit* visit, bint everything) noexcept nogil:
    lock(&region.state.lock)
    cdef size_t streams = region.streams.count
    cdef size_t graphs = region.graphs.count if everything or are_graphs_due(region) else 0
    cdef bint is_whole = graphs == region.graphs.count
    if is_whole:
        region.graphs_seen = load(&graphs_gone)
    if streams > BATCH and streams < region.list_limit and not everything:
        streams, is_whole = BATCH, False
    cdef bint sees_all_streams = streams == region.streams.count
    region.freed = 0
    while streams:
        streams = reclaim_batch(region, &region.streams, streams, visit)
    while graphs:
        graphs = reclaim_batch(region, &region.graphs, graphs, visit)
    streams = region.away.count if everything or visit.poll.thrift == EAGER else 0
    while streams:
        streams = reclaim_batch(region, &region.away, streams, visit)
    if sees_all_streams:
        region.list_limit = max(<size_t>FEW_LISTS, 2 * region.streams.count)
    unlock(&region.state.lock)
    return is_whole


cdef size_t reclaim_batch(Region* region, Ring* ring, size_t wanted, Visit* visit) noexcept nogil:
    """Visit some of a ring's next `wanted` lists, and return how many are left.

    It starts and ends under the lock, and makes its driver calls outside it.
    """
    cdef Question[BATCH] questions
    cdef size_t _, index, count = 0, visited = min(wanted, ring.count, <size_t>BATCH)
    cdef StreamList* freed
    cdef uint64_t epoch
    for _ in range(visited):
        freed, ring.first = ring.first, ring.first.next
        if freed.timeline.gate != visit.spared or is_closed(freed.timeline):
            epoch = 0 if is_empty(all_blocks(region, freed)) else freed.newest
            questions[count] = Question(retain(freed.timeline), freed.tier, epoch, NULL)
            count += 1
    unlock(&region.state.lock)
    for index in range(count):
        has_passed(questions[index].timeline.gate, questions[index].epoch, visit.poll)

    lock(&region.state.lock)
    for index in range(count):
        freed = find_list_in(region, questions[index].timeline, questions[index].tier)
        if freed != NULL and sweep(region, freed):
            questions[index].emptied = remove_list(region, freed)
            release(questions[index].timeline)  # The question has another reference.
        elif freed != NULL:
            visit.is_waiting = True
    unlock(&region.state.lock)
    for index in range(count):
        release(questions[index].timeline)
        free(questions[index].emptied)
    lock(&region.state.lock)
    return wanted - visited if visited else 0


cdef bint sweep(Region* region, StreamList* freed) noexcept nogil:
    """Make idle the blocks whose epochs have passed, and return whether the list is empty."""
    cdef FreeSet* blocks = all_blocks(region, freed)
    cdef uint64_t passed = passed_epoch(freed.timeline.gate)
    if passed == freed.swept and passed < freed.newest:
        return is_empty(blocks)
    freed.swept = passed
    cdef Block* block
    cdef Block* following
    cdef int zone
    for zone in range(2):
        block = first_of(blocks, zone, 0)
        while block != NULL:
            following = listed_after(block)
            if epoch_of(block) <= passed:
                unlist(block)
                heap_free(&region.heap, idle_set(&region.heap, freed.tier), block, 0)
            block = following
    return is_empty(blocks)


cdef void reclaim_for(
    Region* region, Timeline* asking, Timeline* spared, int thrift, double seconds
) noexcept nogil:
    """Reclaim ahead of a request, again and again for up to `seconds` while other streams are busy.

    A stream that is alone in the arena can use all of its list, so it is spared the driver calls.
    """
    cdef double deadline = now() + seconds
    cdef bint is_shared
    cdef Visit visit
    while True:
        lock(&region.state.lock)
        is_shared = has_other_lists(region, asking)
        unlock(&region.state.lock)
        if not is_shared:
            return
        visit = Visit(new_poll(thrift), spared, False)
        visit_lists(region, &visit, False)
        if not visit.is_waiting or now() >= deadline:
            return


cdef Pending pending_in(Region* region) noexcept nogil:
    """What the memory that is freed but not idle is waiting for."""
    cdef Pending pending = PENDING_WORK if region.state.in_transit else 0
    cdef Timeline* gate
    cdef StreamList* freed = <StreamList*>table_after(&region.lists, NULL)
    while freed != NULL:
        gate = freed.timeline.gate
        if not is_empty(all_blocks(region, freed)):
            pending |= PENDING_WORK if passed_epoch(gate) >= freed.newest else pending_on(gate)
        freed = <StreamList*>table_after(&region.lists, &freed.entry)
    return pending
