# The free list of each stream, and the fast paths into and out of it.

from libc.stdint cimport uint64_t

from cymempool._allocators.arena.fit cimport choose, cut_from
from cymempool._allocators.arena.heap cimport (
    BINS,
    LARGE,
    NATIVE,
    SMALL_BELOW,
    Block,
    FreeSet,
    bin_of,
    heap_free,
    zone_of,
)
from cymempool._allocators.arena.quick_lists cimport MOST_QUICK, flush_quick, pop_quick, push_quick
from cymempool._allocators.arena.span_fit cimport span_in_place_of, take_span
from cymempool._allocators.arena.state cimport Region, Span, State, StreamList, is_ordinary_host_memory
from cymempool._base.atomic cimport load
from cymempool._base.compiler cimport ensure, likely, unlikely
from cymempool._base.table cimport table_find
from cymempool._streams.timeline cimport Pending, Timeline, current_epoch, immediate


cdef enum:
    SCATTER_FRACTION = 32  # of the reserved bytes
    LEAST_SCATTER = 16 << 20

cdef bint reclaim(State* state, int thrift, bint everything) noexcept nogil
cdef void reclaim_for(
    Region* region, Timeline* asking, Timeline* spared, int thrift, double seconds
) noexcept nogil


# These are called under the lock.

cdef StreamList* add_list(Region* region, Timeline* timeline, int tier) noexcept nogil
cdef bint has_other_lists(Region* region, Timeline* asking) noexcept nogil
cdef StreamList* list_if_alone(Region* region, Timeline* timeline) noexcept nogil
cdef Pending pending_in(Region* region) noexcept nogil


cdef inline StreamList* find_list(Region* region, Timeline* timeline) noexcept nogil:
    ensure(load(&region.state.lock.taken), "the free lists are used under the arena's lock")
    if unlikely(region.last_list == NULL or region.last_list.timeline != timeline):
        region.last_list = <StreamList*>table_find(&region.lists, <size_t>timeline)
    return region.last_list


cdef inline StreamList* find_list_in(Region* region, Timeline* timeline, int tier) noexcept nogil:
    return <StreamList*>table_find(&region.lists, <size_t>timeline + tier)


cdef inline FreeSet* all_blocks(Region* region, StreamList* freed) noexcept nogil:
    flush_quick(&region.heap, &freed.quick, &freed.blocks, freed.newest)
    return &freed.blocks


cdef inline FreeSet* blocks_of(Region* region, Timeline* timeline) noexcept nogil:
    cdef StreamList* freed = find_list(region, timeline)
    return all_blocks(region, freed) if freed != NULL else NULL


cdef inline bint should_reclaim_first(Region* region, FreeSet* own, size_t size) noexcept nogil:
    """Whether a request that might be served at once had better wait for the lists to be reclaimed.

    Blocks in different lists do not merge. If much is scattered so, a large request that cuts up what
    happens to be at hand leaves the heap fragmented.
    """
    if likely(region.streams.count <= (own != NULL)):
        return False
    if own == NULL and region.streams.count >= region.list_limit:
        return True
    cdef size_t much = max(region.state.reserved // SCATTER_FRACTION, <size_t>LEAST_SCATTER)
    if size < SMALL_BELOW or region.freed < much:
        return False
    cdef Block* alike = own.first[LARGE * BINS + bin_of(size)] if own != NULL else NULL
    return alike == NULL or alike.size != size


cdef inline Block* take_at_hand(
    Region* region, size_t size, size_t alignment, Timeline* timeline
) noexcept nogil:
    """The fast path: a live block out of the timeline's list or the idle set, or NULL."""
    cdef StreamList* freed = find_list(region, timeline)
    cdef FreeSet* own = NULL
    cdef Block* block
    if likely(freed != NULL):
        block = pop_quick(&freed.quick, size, alignment)
        if block != NULL:
            return block
        own = &freed.blocks
        if size < SMALL_BELOW and freed.quick.count == MOST_QUICK:  # full of sizes that nobody wants
            all_blocks(region, freed)
    if should_reclaim_first(region, own, size):
        return NULL
    block = choose(&region.heap, own, zone_of(size), size, alignment)
    if block == NULL:
        return NULL
    cdef Span* span = NULL
    if unlikely(size >= region.least_span):
        span = span_in_place_of(region, own, block, size, alignment)
    if likely(span == NULL):
        return cut_from(&region.heap, block, size, alignment)
    # On the host the pieces must then be vacated, outside the lock.
    return &span.block if not is_ordinary_host_memory(region.state) and take_span(span, size) else NULL


cdef inline bint put_in_list(Region* region, Block* block, Timeline* timeline) noexcept nogil:
    """False if malloc fails."""
    cdef StreamList* freed = find_list(region, timeline)
    if unlikely(freed == NULL):
        freed = add_list(region, timeline, NATIVE)
        if freed == NULL:
            return False
    cdef uint64_t epoch = current_epoch()
    # The host stream's blocks are idle whatever their epoch.
    if unlikely(epoch > freed.newest and timeline != &immediate):
        all_blocks(region, freed)  # while the quick ones can still have the epoch of their frees
        freed.newest = epoch
    region.freed += block.size
    if not push_quick(&freed.quick, block):
        heap_free(&region.heap, &freed.blocks, block, freed.newest)
    return True
