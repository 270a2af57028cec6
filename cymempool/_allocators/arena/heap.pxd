# A heap of addresses: two-level segregated fit, with its records on the host. It takes no lock and
# knows nothing of what is behind the addresses.
#
# A block is live or in one free set. Free neighbours in the same set are always merged; those in
# different sets are not, so that memory that anyone may use is never tied to one stream's.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._base.bits cimport highest_bit, lowest_bit, round_up
from cymempool._base.records cimport Records, drop_record, new_record, stock


cdef enum:
    UNIT = 256             # every address and size is a multiple
    SMALL_BELOW = 1 << 20  # smaller blocks have their own zone, where they cannot break up the large ones
    LARGE = 0
    SMALL = 1
    BIN_BITS = 5           # 32 bins for each doubling of size
    BIN_WORDS = 19         # enough for 2**49 bytes
    BINS = BIN_WORDS * 64
    TRIES = 4              # blocks looked at in one bin

cdef extern from *:
    """
    struct cym_free_set;
    typedef struct cym_block {
        uintptr_t address;
        size_t size;
        struct cym_block *before, *after, *previous, *next;
        struct cym_free_set *owner;
        uint64_t stamp : 63, zone : 1;
    } cym_block;
    """
    # One cache line.
    ctypedef struct Block "cym_block":
        uintptr_t address
        size_t size
        Block* before    # its neighbours by address; NULL at the ends of a range
        Block* after
        Block* previous  # in its bin
        Block* next
        FreeSet* owner   # NULL while live
        uint64_t stamp   # of the latest free that went into it
        int zone

cdef struct Bins:
    uint64_t summary  # which words of `filled` are not zero
    uint64_t filled[BIN_WORDS]
    Block* first[BINS]

cdef struct FreeSet "cym_free_set":
    Bins zones[2]

cdef struct Heap:
    Records records
    FreeSet idle    # backed by memory, and anyone's to use
    FreeSet vacant  # addresses with nothing behind them


cdef inline uintptr_t end_of(Block* block) noexcept nogil:
    return block.address + block.size


cdef inline bint is_empty(FreeSet* blocks) noexcept nogil:
    return not (blocks.zones[LARGE].summary | blocks.zones[SMALL].summary)


cdef inline size_t bin_of(size_t size) noexcept nogil:
    cdef size_t units = size // UNIT
    cdef int shift = highest_bit(units | 1 << BIN_BITS) - BIN_BITS
    return (<size_t>shift << BIN_BITS) + (units >> shift)


cdef inline Block* first_from(Bins* bins, size_t index) noexcept nogil:
    """The first block of the first filled bin from `index` up, or NULL."""
    cdef size_t word = index // 64
    cdef uint64_t bits = bins.filled[word] >> (index % 64) << (index % 64)
    if not bits:
        bits = bins.summary >> (word + 1) << (word + 1)
        if not bits:
            return NULL
        word = lowest_bit(bits)
        bits = bins.filled[word]
    return bins.first[word * 64 + lowest_bit(bits)]


cdef inline Block* listed_after(Block* block) noexcept nogil:
    """Walk a zone of a free set, from smaller bins to larger."""
    if block.next != NULL:
        return block.next
    return first_from(&block.owner.zones[block.zone], bin_of(block.size) + 1)


cdef inline void enlist(FreeSet* owner, Block* block) noexcept nogil:
    cdef Bins* bins = &owner.zones[block.zone]
    cdef size_t index = bin_of(block.size)
    block.owner = owner
    block.previous = NULL
    block.next = bins.first[index]
    bins.first[index] = block
    if block.next != NULL:
        block.next.previous = block
    else:
        bins.filled[index // 64] |= <uint64_t>1 << (index % 64)
        bins.summary |= <uint64_t>1 << (index // 64)


cdef inline void unlist(Block* block) noexcept nogil:
    cdef Bins* bins = &block.owner.zones[block.zone]
    cdef size_t index
    block.owner = NULL
    if block.next != NULL:
        block.next.previous = block.previous
    if block.previous != NULL:
        block.previous.next = block.next
        return
    index = bin_of(block.size)
    bins.first[index] = block.next
    if block.next == NULL:
        bins.filled[index // 64] &= ~(<uint64_t>1 << (index % 64))
        if not bins.filled[index // 64]:
            bins.summary &= ~(<uint64_t>1 << (index // 64))


cdef inline bint stock_records(Heap* heap) noexcept nogil:
    """Call before each `carve`, `claim` or `add_range`; false if malloc fails."""
    return stock(&heap.records, sizeof(Block), 2)


cdef inline Block* split(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Cut an unlisted block after `size` bytes, and return the rest."""
    cdef Block* rest = <Block*>new_record(&heap.records)
    rest[0] = block[0]
    rest.address += size
    rest.size -= size
    rest.before = block
    if rest.after != NULL:
        rest.after.before = rest
    block.after = rest
    block.size = size
    return rest


cdef inline void absorb_next(Heap* heap, Block* block) noexcept nogil:
    """Merge an unlisted block with the unlisted one after it."""
    cdef Block* gone = block.after
    block.size += gone.size
    block.after = gone.after
    if block.after != NULL:
        block.after.before = block
    drop_record(&heap.records, gone)


cdef inline Block* carve(Heap* heap, Block* block, uintptr_t address, size_t size) noexcept nogil:
    """Make part of a free block live. What is left on either side stays in its set."""
    cdef FreeSet* owner = block.owner
    unlist(block)
    if address != block.address:
        block = split(heap, block, address - block.address)
        enlist(owner, block.before)
    if size != block.size:
        enlist(owner, split(heap, block, size))
    return block


cdef inline Block* give(Heap* heap, FreeSet* owner, Block* block, uint64_t stamp) noexcept nogil:
    """Put a live block in a set, with a stamp no lower than any there. Returns the merged block."""
    if block.after != NULL and block.after.owner == owner:
        unlist(block.after)
        absorb_next(heap, block)
    if block.before != NULL and block.before.owner == owner:
        block = block.before
        unlist(block)
        absorb_next(heap, block)
    block.stamp = stamp
    enlist(owner, block)
    return block


cdef inline Block* tightest(Block* block, size_t size) noexcept nogil:
    """The smallest block that is large enough, and then the lowest, among the first few of a bin."""
    cdef Block* best = NULL
    cdef int tries = TRIES
    while block != NULL and tries:
        if block.size >= size and (
            best == NULL
            or block.size < best.size
            or (block.size == best.size and block.address < best.address)
        ):
            best = block
        block = block.next
        tries -= 1
    return best


cdef inline Block* good_fit(Bins* bins, size_t size) noexcept nogil:
    cdef size_t index = bin_of(size)
    cdef Block* block = bins.first[index]
    if size < SMALL_BELOW:  # they hardly count toward the footprint, and there can be millions
        return block if block != NULL and block.size >= size else first_from(bins, index + 1)
    block = tightest(block, size)
    return block if block != NULL else tightest(first_from(bins, index + 1), size)


cdef inline bint is_frontier(Heap* heap, Block* block) noexcept nogil:
    """Whether a free block could be extended with new pages.

    Such a block is used last. Placement then does not depend on how far the heap has grown, so a
    workload that repeats itself keeps the footprint of its first round.
    """
    cdef Block* after = block.after
    if after != NULL and after.owner == &heap.idle:
        after = after.after
    return after != NULL and after.owner == &heap.vacant


cdef inline Block* aligned_fit(Bins* bins, size_t size, size_t alignment) noexcept nogil:
    cdef Block* block = good_fit(bins, size) if bins.summary else NULL
    if block != NULL and alignment > UNIT and round_up(block.address, alignment) + size > end_of(block):
        return good_fit(bins, size + alignment - UNIT)
    return block


cdef inline Block* inland_after(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Among the few blocks listed after this one, the first that fits and is not at the frontier."""
    cdef int _
    for _ in range(TRIES):
        block = listed_after(block)
        if block == NULL or (block.size >= size and not is_frontier(heap, block)):
            return block
    return NULL


cdef inline Block* choose(Heap* heap, Bins* own, Bins* idle, size_t size, size_t alignment) noexcept nogil:
    """The tighter of the two sets' fits away from the frontier, else the lower one at it."""
    cdef Block* first = aligned_fit(own, size, alignment) if own != NULL else NULL
    cdef Block* second = aligned_fit(idle, size, alignment)
    cdef Block* last_resort = NULL
    size += max(alignment, <size_t>UNIT) - UNIT
    if first != NULL and is_frontier(heap, first):
        last_resort, first = first, inland_after(heap, first, size)
    if second != NULL and (first == NULL or second.size < first.size):
        if is_frontier(heap, second):
            if last_resort == NULL or second.address < last_resort.address:
                last_resort = second
            second = inland_after(heap, second, size)
        if second != NULL and (first == NULL or second.size < first.size):
            return second
    return first if first != NULL else last_resort


cdef inline Block* take_block(
    Heap* heap, FreeSet* own, int zone, size_t size, size_t alignment
) noexcept nogil:
    """Return a live block out of one that is idle or in `own` (which may be NULL), or NULL."""
    cdef Bins* bins = &own.zones[zone] if own != NULL else NULL
    cdef Block* block = bins.first[bin_of(size)] if own != NULL else NULL
    if block != NULL and block.size == size and block.next == NULL and not block.address & (alignment - 1):
        unlist(block)  # the usual case in a loop, and nothing could fit better
        return block
    block = choose(heap, bins, &heap.idle.zones[zone], size, alignment)
    if block == NULL or not stock_records(heap):
        return NULL
    return carve(heap, block, round_up(block.address, alignment), size)


cdef inline Block* add_range(
    Heap* heap, FreeSet* owner, int zone, uintptr_t address, size_t size
) noexcept nogil:
    """Add addresses that have no neighbours."""
    cdef Block* block = <Block*>new_record(&heap.records)
    block.address = address
    block.size = size
    block.zone = zone
    block.before = block.after = NULL
    return give(heap, owner, block, 0)
