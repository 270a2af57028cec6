# Which free block a request gets: the smallest that holds it, then the lowest, cut from its low end,
# and one in the wilderness, next to unmapped addresses, only if there is no other.

from cymempool._allocators.arena.heap cimport (
    SORTED,
    UNIT,
    Block,
    FreeSet,
    Heap,
    carve,
    end_of,
    first_from,
    first_of,
    listed_after,
    stock_records,
    unlist,
)
from cymempool._base.bits cimport round_up
from cymempool._base.compiler cimport likely


cdef inline Block* best_fit(FreeSet* bins, int zone, size_t size) noexcept nogil:
    cdef Block* block = first_of(bins, zone, size)
    cdef int tries = SORTED
    while block != NULL and block.size < size:
        tries -= 1
        block = block.next if tries and block.next != NULL else first_from(bins, block.bin + 1)
    return block


cdef inline Block* aligned_fit(FreeSet* bins, int zone, size_t size, size_t alignment) noexcept nogil:
    cdef Block* block = best_fit(bins, zone, size)
    if likely(alignment <= UNIT) or block == NULL:
        return block
    if round_up(block.address, alignment) + size <= end_of(block):
        return block
    return best_fit(bins, zone, size + alignment - UNIT)


cdef inline bint is_wilderness(Heap* heap, Block* block) noexcept nogil:
    """Whether a free block could be extended with new pages.

    Such a block is used last. Placement then does not depend on how far the heap has grown, so a
    workload that repeats itself keeps the footprint of its first round.
    """
    cdef Block* after = block.after
    if after != NULL and after.owner == &heap.idle:
        after = after.after
    return after != NULL and after.owner == &heap.unmapped


cdef inline Block* enclosed_after(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Among the few blocks listed after this one, the first that fits and is not in the wilderness."""
    cdef int _
    for _ in range(4):
        block = listed_after(block)
        if block == NULL or (block.size >= size and not is_wilderness(heap, block)):
            return block
    return NULL


cdef inline Block* choose(Heap* heap, FreeSet* own, int zone, size_t size, size_t alignment) noexcept nogil:
    """The tighter fit in `own` or the idle set outside the wilderness, else the lower one in it, or NULL."""
    cdef Block* first = aligned_fit(own, zone, size, alignment) if own != NULL else NULL
    if first != NULL and first.size == size:
        return first
    cdef Block* second = aligned_fit(&heap.idle, zone, size, alignment)
    cdef Block* last_resort = NULL
    size += max(alignment, <size_t>UNIT) - UNIT
    if first != NULL and is_wilderness(heap, first):
        last_resort, first = first, enclosed_after(heap, first, size)
    if second != NULL and (first == NULL or second.size < first.size):
        if is_wilderness(heap, second):
            if last_resort == NULL or second.address < last_resort.address:
                last_resort = second
            second = enclosed_after(heap, second, size)
        if second != NULL and (first == NULL or second.size < first.size):
            return second
    return first if first != NULL else last_resort


cdef inline Block* cut_from(Heap* heap, Block* block, size_t size, size_t alignment) noexcept nogil:
    """Return a live block out of the chosen one, or NULL if malloc fails."""
    if block.size == size:
        unlist(block)
        return block
    return carve(heap, block, round_up(block.address, alignment), size) if stock_records(heap) else NULL
