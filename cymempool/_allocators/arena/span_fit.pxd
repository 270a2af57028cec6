# Which span a request gets: the oldest that is free, unless the request has a place that is older still.
#
# A workload that repeats itself then chooses as it did in its first round, and seldom needs a new span.
# All of this is under the lock.

from libc.stdint cimport SIZE_MAX, uint64_t, uintptr_t

from cymempool._allocators.arena.fit cimport is_wilderness
from cymempool._allocators.arena.heap cimport (
    BIN_WORDS,
    LARGE,
    Block,
    FreeSet,
    Heap,
    Walk,
    end_of,
    walk_after,
    walk_from,
)
from cymempool._allocators.arena.placement cimport Plan, claim
from cymempool._allocators.arena.state cimport Piece, Region, Span
from cymempool._base.records cimport stock


cdef enum:
    SEED_FRACTION = 8  # A free piece is found by a block of at least this fraction of its size.


cdef inline bint is_free_for(Heap* heap, FreeSet* own, Block* block) noexcept nogil:
    return block != NULL and block.owner != NULL and (block.owner == &heap.idle or block.owner == own)


cdef inline size_t part_used(Piece* piece, size_t size) noexcept nogil:
    """How much of a piece lies under a block of this size."""
    return min(piece.size, size - min(size, piece.offset))


cdef inline Block* block_within(FreeSet* blocks, Piece* piece, size_t used, size_t least) noexcept nogil:
    """The heap has no index by address, but it has few free blocks that are large."""
    cdef Walk walk = Walk(piece.size, False, False, 0)
    cdef Block* block = walk_from(&walk, blocks, LARGE, least)
    while block != NULL and (block.address >= piece.address + used or end_of(block) <= piece.address):
        block = walk_after(&walk, block)
    return block


cdef inline bint has_large_blocks(FreeSet* blocks) noexcept nogil:
    return blocks != NULL and blocks.summary & ((<uint64_t>1 << BIN_WORDS) - 1) != 0


cdef inline Block* start_if_free(Heap* heap, FreeSet* own, Piece* piece, size_t used) noexcept nogil:
    """The block that holds a piece's first byte, if the part to be used is all free."""
    cdef Block* first
    if has_large_blocks(own) and has_large_blocks(&heap.idle):
        first = block_within(own, piece, used, used // SEED_FRACTION)
        if first == NULL:
            first = block_within(&heap.idle, piece, used, used // SEED_FRACTION)
    else:  # Neighbours in one set are merged, so one block must hold it all.
        first = block_within(own if has_large_blocks(own) else &heap.idle, piece, used, used)
    cdef Block* last = first
    while is_free_for(heap, own, first) and first.address > piece.address:
        first = first.before
    while is_free_for(heap, own, last) and end_of(last) < piece.address + used:
        last = last.after
    return first if is_free_for(heap, own, first) and is_free_for(heap, own, last) else NULL


cdef inline bint can_serve(Span* span, FreeSet* own, size_t size, size_t alignment) noexcept nogil:
    """If so, each piece that is needed has the free block that it starts in.

    The piece that was in use last time probably still is, so it is looked at first.
    """
    if span.is_live or not span.least <= size <= span.size or span.block.address & (alignment - 1):
        return False
    cdef Piece* piece
    cdef int _
    for _ in range(span.piece_count):
        piece = &span.pieces[span.next_to_check]
        if piece.offset < size:
            piece.block = start_if_free(&span.region.heap, own, piece, part_used(piece, size))
            if piece.block == NULL:
                return False
        span.next_to_check = (span.next_to_check or span.piece_count) - 1
    return True


cdef inline Span* span_older_than(
    Region* region, FreeSet* own, uintptr_t end, size_t size, size_t alignment
) noexcept nogil:
    """The oldest free span that was made before the heap's pages reached `end`, or NULL.

    For a request that has no place, `end` is SIZE_MAX. One that has a place looks only at the spans that were
    needed for about its size, as each look takes time.
    """
    cdef Span* span = region.spans
    while span != NULL:
        if span.top < end and (size >= span.least_needed or end == SIZE_MAX):
            if can_serve(span, own, size, alignment):
                break
        span = span.next
    return span


cdef inline Span* span_in_place_of(
    Region* region, FreeSet* own, Block* chosen, size_t size, size_t alignment
) noexcept nogil:
    if not is_wilderness(&region.heap, chosen):
        return NULL
    return span_older_than(region, own, chosen.address + size, size, alignment)


cdef inline void note_need(Span* span, size_t size) noexcept nogil:
    """A request that had no place has got this span. Next round it may be a little smaller."""
    span.least_needed = min(span.least_needed, size - size // 8)
    span.region.least_span = min(span.region.least_span, span.least_needed)


cdef inline bint take_span(Span* span, size_t size) noexcept nogil:
    """Call it once `can_serve` has said yes. If malloc fails it is false, and nothing has changed.

    A cut leaves the lower part of a block in its record, so the highest piece goes first.
    """
    cdef Plan plan
    cdef Piece* piece
    cdef int index
    plan.heap = &span.region.heap
    if not stock(&plan.heap.records, sizeof(Block), 2 * <size_t>span.piece_count + 2):
        return False
    for index in range(span.piece_count):
        piece = &span.pieces[index]
        if piece.offset < size:
            plan.first, plan.address, plan.size = piece.block, piece.address, part_used(piece, size)
            piece.block = claim(&plan)
    span.region.state.span_counts.uses += 1
    span.is_live, span.block.size, span.last_use = True, size, span.region.state.span_counts.uses
    return True
