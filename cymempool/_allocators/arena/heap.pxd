# A heap of addresses: two-level segregated fit, with its records on the host. It takes no lock and
# knows nothing of what is behind the addresses.
#
# A block is live or in one free set. Free neighbours in the same set are always merged; those in
# different sets are not, so that memory that anyone may use is never tied to one stream's.

from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from cymempool._base.bits cimport highest_bit, lowest_bit
from cymempool._base.compiler cimport ensure
from cymempool._base.records cimport Records, drop_record, new_record, stock
from cymempool._base.table cimport Entry


cdef enum:
    UNIT = 256             # every address and size is a multiple
    GRANULE = 2 << 20      # unmapped blocks, pages and slabs are multiples
    SMALL_BELOW = 2 << 20  # smaller blocks have their own zone, where they cannot break up the large ones
    LARGE = 0
    SMALL = 1
    BIN_BITS = 5           # 32 bins for each doubling of size
    BIN_WORDS = 19         # enough for 2**49 bytes, so that a zone's last bin is always empty
    BINS = BIN_WORDS * 64
    SORTED = 8             # this many large blocks at the head of a bin are kept in order
    SHORT_WALK = 256

# What is behind a block. Requests are served from the native tier, so a free block is in one tier only.
cdef enum:
    NATIVE = 0    # the arena's own kind of memory
    OVERFLOW = 1  # host pages in place of the device's
    ASLEEP = 2    # host pages or nothing, until a wake
    TIERS = 3

cdef extern from *:
    """
    struct cym_free_set;
    typedef struct cym_block {
        union { cym_entry entry; struct { struct cym_block *next; uintptr_t address; }; };
        size_t size;
        struct cym_block *before, *after, **link;
        struct cym_free_set *owner;
        uint16_t bin, epoch_high;
        uint32_t epoch_low;
    } cym_block;
    """
    # One cache line. Whoever has a live block may use its `entry`, `next`, `link` and epoch.
    ctypedef struct Block "cym_block":
        Entry entry      # `next` and `address`
        Block* next      # in its bin
        uintptr_t address
        size_t size
        Block* before    # its neighbours by address; NULL at the ends of a range
        Block* after
        Block** link     # what points to it in its bin
        FreeSet* owner   # NULL while live
        size_t bin       # while it is live, any of its zone's
        uint64_t epoch_high  # see `epoch_of`; not bit fields, which stall the processor here
        uint32_t epoch_low

# The bins of one zone, then those of the other.
cdef struct FreeSet "cym_free_set":
    uint64_t summary  # which words of `filled` are not zero
    uint64_t filled[2 * BIN_WORDS]
    Block* first[2 * BINS]

cdef struct Heap:
    Records records
    FreeSet idle    # backed by memory, and anyone's to use
    FreeSet unmapped  # addresses with nothing behind them
    FreeSet idle_away[TIERS - 1]  # `idle` for the other tiers


cdef inline FreeSet* idle_set(Heap* heap, int tier) noexcept nogil:
    return &heap.idle if tier == NATIVE else &heap.idle_away[tier - 1]


cdef inline uintptr_t end_of(Block* block) noexcept nogil:
    return block.address + block.size


cdef inline bint is_empty(FreeSet* blocks) noexcept nogil:
    return not blocks.summary


cdef inline int zone_of(size_t size) noexcept nogil:
    return SMALL if size < SMALL_BELOW else LARGE


cdef inline size_t bin_of(size_t size) noexcept nogil:
    cdef size_t units = size // UNIT
    cdef int shift = highest_bit(units | 1 << BIN_BITS) - BIN_BITS
    return (<size_t>shift << BIN_BITS) + (units >> shift)


cdef inline int zone_holding(Block* block) noexcept nogil:
    return block.bin >= BINS


cdef inline uint64_t epoch_of(Block* block) noexcept nogil:
    """That of the latest free that went into a block. Its 48 bits last for 2.8e14 fences."""
    return <uint64_t>block.epoch_high << 32 | block.epoch_low


cdef inline void set_epoch(Block* block, uint64_t epoch) noexcept nogil:
    block.epoch_high, block.epoch_low = epoch >> 32, <uint32_t>epoch


cdef inline Block* first_of(FreeSet* bins, int zone, size_t size) noexcept nogil:
    """A zone's first block from the bin of this size up, or NULL."""
    return first_from(bins, zone * BINS + bin_of(size))


cdef inline Block* first_from(FreeSet* bins, size_t index) noexcept nogil:
    """The first block of the first filled bin from `index` to the end of its zone, or NULL."""
    cdef size_t word = index // 64
    cdef uint64_t bits = bins.filled[word] >> (index % 64) << (index % 64)
    if not bits:
        bits = bins.summary >> (word + 1) << (word + 1)
        if word < BIN_WORDS:
            bits &= (<uint64_t>1 << BIN_WORDS) - 1
        if not bits:
            return NULL
        word = lowest_bit(bits)
        bits = bins.filled[word]
    return bins.first[word * 64 + lowest_bit(bits)]


cdef inline Block* listed_after(Block* block) noexcept nogil:
    """Walk a zone of a free set, from smaller bins to larger."""
    if block.next != NULL:
        return block.next
    return first_from(block.owner, block.bin + 1)


# A walk over a zone of a free set that takes a bounded time, unless it is exhaustive. After SHORT_WALK blocks
# it skips to those of a size that is likely to serve, and after as many again it ends.
cdef struct Walk:
    size_t likely_size
    bint is_exhaustive
    bint was_cut_short  # stays set from one walk to the next
    int steps


cdef inline Block* walk_from(Walk* walk, FreeSet* blocks, int zone, size_t size) noexcept nogil:
    walk.steps = 0
    return first_of(blocks, zone, size) if blocks != NULL else NULL


cdef inline Block* walk_after(Walk* walk, Block* block) noexcept nogil:
    cdef Block* following = listed_after(block)
    walk.steps += 1
    if following == NULL or walk.is_exhaustive or walk.steps % SHORT_WALK:
        return following
    walk.was_cut_short = True
    if walk.steps > SHORT_WALK:
        return NULL
    if bin_of(following.size) >= bin_of(walk.likely_size):
        return following
    return first_of(block.owner, zone_holding(block), walk.likely_size)


cdef inline bint precedes(Block* block, Block* other) noexcept nogil:
    return block.size < other.size or (block.size == other.size and block.address < other.address)


cdef inline void enlist(FreeSet* owner, Block* block) noexcept nogil:
    cdef size_t index = zone_holding(block) * BINS + bin_of(block.size)
    cdef Block** link = &owner.first[index]
    cdef Block* following = link[0]
    cdef int steps = SORTED
    block.owner = owner
    block.bin = index
    if following == NULL:
        owner.filled[index // 64] |= <uint64_t>1 << (index % 64)
        owner.summary |= <uint64_t>1 << (index // 64)
    else:
        # Small blocks hardly count toward the footprint, and there can be millions.
        while block.size >= SMALL_BELOW and steps and following != NULL and precedes(following, block):
            link = &following.next
            following = link[0]
            steps -= 1
        if following != NULL:
            following.link = &block.next
    block.next = following
    block.link = link
    link[0] = block


cdef inline void unlist(Block* block) noexcept nogil:
    cdef FreeSet* bins = block.owner
    cdef size_t index = block.bin
    block.owner = NULL
    block.link[0] = block.next
    if block.next != NULL:
        block.next.link = block.link
        return
    # No branches here, as they could not be predicted.
    cdef uint64_t word = bins.filled[index // 64] ^ <uint64_t>(bins.first[index] == NULL) << (index % 64)
    bins.filled[index // 64] = word
    bins.summary ^= <uint64_t>(word == 0) << (index // 64)


cdef inline bint stock_records(Heap* heap) noexcept nogil:
    """Call before each `carve`, `claim` or `add_range`; false if malloc fails."""
    return stock(&heap.records, sizeof(Block), 2)


cdef inline Block* split(Heap* heap, Block* block, size_t size) noexcept nogil:
    """Cut an unlisted block after `size` bytes, and return the rest."""
    cdef Block* rest = <Block*>new_record(&heap.records)
    rest.address = block.address + size
    rest.size = block.size - size
    rest.before = block
    rest.after = block.after
    rest.owner = NULL
    rest.bin, rest.epoch_high, rest.epoch_low = block.bin, block.epoch_high, block.epoch_low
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
    ensure(block.address <= address and address + size <= end_of(block), "a block is cut within its bounds")
    cdef FreeSet* owner = block.owner
    unlist(block)
    if address != block.address:
        block = split(heap, block, address - block.address)
        enlist(owner, block.before)
    if size != block.size:
        enlist(owner, split(heap, block, size))
    return block


cdef inline Block* heap_free(Heap* heap, FreeSet* owner, Block* block, uint64_t epoch) noexcept nogil:
    """Put a live block in a set, with an epoch no lower than any there. Returns the merged block."""
    ensure(block.owner == NULL, "a block is freed only once")
    if block.after != NULL and block.after.owner == owner:
        unlist(block.after)
        absorb_next(heap, block)
    if block.before != NULL and block.before.owner == owner:
        block = block.before
        unlist(block)
        absorb_next(heap, block)
    set_epoch(block, epoch)
    enlist(owner, block)
    return block


cdef inline Block* add_range(
    Heap* heap, FreeSet* owner, int zone, uintptr_t address, size_t size
) noexcept nogil:
    """Add addresses that have no neighbours."""
    cdef Block* block = <Block*>new_record(&heap.records)
    block.address = address
    block.size = size
    block.bin = zone * BINS
    block.before = block.after = NULL
    block.owner = NULL
    return heap_free(heap, owner, block, 0)
