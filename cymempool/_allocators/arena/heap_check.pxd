# The heap checker, for builds with assertions. It aborts on the first broken invariant.

from libc.stdint cimport SIZE_MAX, uint64_t, uintptr_t

from cymempool._allocators.arena.heap cimport (
    BINS,
    GRANULE,
    TIERS,
    UNIT,
    Block,
    FreeSet,
    bin_of,
    end_of,
    epoch_of,
    idle_set,
)
from cymempool._allocators.arena.page_table cimport Mapping, PageTable, page_at, page_start
from cymempool._allocators.arena.state cimport Piece, Region, Span, State, StreamList
from cymempool._base.compiler cimport ASSERTIONS, ensure
from cymempool._base.lock cimport lock, unlock
from cymempool._base.table cimport Entry, table_after


cdef inline void check_arena(State* state) noexcept nogil:
    """Takes the lock. A large heap is checked less often, so that the cost of a call stays flat."""
    if not ASSERTIONS:
        return
    cdef Region* region = &state.region
    lock(&state.lock)
    state.unchecked += 1
    if state.unchecked * 256 >= state.region.heap.records.total + 64 * state.region.lists.count:
        state.unchecked = 0
        while region != NULL:
            check_region(region)
            region = region.next
        check_pages(state)
    unlock(&state.lock)


cdef inline void check_region(Region* region) noexcept nogil:
    cdef int tier
    for tier in range(TIERS):
        check_set(region, idle_set(&region.heap, tier), 0)
    check_set(region, &region.heap.unmapped, 0)
    cdef size_t in_rings = region.streams.count + region.graphs.count + region.away.count
    ensure(region.lists.count == in_rings, "every free list is in one ring")
    cdef StreamList* freed = <StreamList*>table_after(&region.lists, NULL)
    while freed != NULL:
        ensure(freed.next.previous == freed, "the ring of free lists is linked both ways")
        check_set(region, &freed.blocks, freed.newest)
        freed = <StreamList*>table_after(&region.lists, &freed.entry)
    cdef Span* span = region.spans
    while span != NULL:
        check_span(span)
        span = span.next


cdef inline void check_span(Span* span) noexcept nogil:
    cdef PageTable* pages = &span.region.state.pages
    cdef Piece* piece
    cdef uintptr_t alias, above = SIZE_MAX
    cdef size_t held = 0
    cdef int index
    ensure(span.least_needed >= span.region.least_span, "the fast path knows of every span")
    for index in range(span.piece_count):
        piece = &span.pieces[index]
        ensure(piece.address + piece.size <= above, "pieces do not overlap")
        above = piece.address
        if piece.offset < span.size:
            alias = page_start(pages, span.block.address + piece.offset)
            ensure(
                page_at(pages, alias) == page_at(pages, page_start(pages, piece.address)),
                "a piece is on the same page at both its addresses",
            )
        if span.is_live and piece.offset < span.block.size:
            ensure(piece.block.owner == NULL and piece.block.address == piece.address, "a piece is live")
            held += piece.block.size
    ensure(not span.is_live or held == span.block.size <= span.size, "a span's block lies on its pieces")


cdef inline void check_set(Region* region, FreeSet* blocks, uint64_t newest) noexcept nogil:
    cdef size_t index
    cdef Block** link
    for index in range(2 * BINS):
        link = &blocks.first[index]
        ensure((blocks.filled[index // 64] >> index % 64 & 1) == (link[0] != NULL), "a bin's bit shows it")
        ensure((blocks.summary >> index // 64 & 1) == (blocks.filled[index // 64] != 0), "so does a word's")
        while link[0] != NULL:
            ensure(link[0].owner == blocks and link[0].link == link, "a free block knows its set")
            ensure(link[0].bin == index and bin_of(link[0].size) == index % BINS, "a block is in its bin")
            ensure(epoch_of(link[0]) <= newest, "no block is newer than its list")
            check_block(region, link[0])
            link = &link[0].next


cdef inline void check_block(Region* region, Block* block) noexcept nogil:
    cdef Block* before = block.before
    cdef Block* after = block.after
    ensure(block.size and not (block.address | block.size) % UNIT, "a block is whole units")
    ensure(before == NULL or (before.after == block and end_of(before) == block.address), "neighbours touch")
    ensure(after == NULL or (after.before == block and after.address == end_of(block)), "neighbours touch")
    ensure(after == NULL or after.owner != block.owner, "neighbours in one set are merged")
    if block.owner == &region.heap.unmapped:
        ensure(not (block.address | block.size) % GRANULE, "unmapped addresses are whole granules")
        ensure(page_at(&region.state.pages, block.address) == NULL, "unmapped addresses have no page")


cdef inline void check_pages(State* state) noexcept nogil:
    cdef size_t mapped = 0
    cdef Entry* entry = table_after(&state.pages.mappings, NULL)
    while entry != NULL:
        mapped += (<Mapping*>entry).page.size if (<Mapping*>entry).span == NULL else 0
        entry = table_after(&state.pages.mappings, entry)
    ensure(mapped <= state.reserved + state.asleep + state.overflowed, "every page is counted")
