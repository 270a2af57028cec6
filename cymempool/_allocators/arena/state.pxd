# An arena's state is plain C, because it can outlive the Python object: pages cannot be unmapped while queued
# work may touch them, and the last free must not wait for that.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._allocators.arena.heap cimport Block, FreeSet, Heap
from cymempool._allocators.arena.page_table cimport PageTable, Range
from cymempool._allocators.arena.quick_lists cimport QuickLists
from cymempool._base.clock cimport nap, now
from cymempool._base.lock cimport Lock, lock, unlock
from cymempool._base.table cimport Entry, Table
from cymempool._core.deferred cimport DeferredOp
from cymempool._core.shrinkers cimport Shrinker
from cymempool._streams.timeline cimport Timeline


cdef enum:
    FEW_LISTS = 16
    SPARE_LISTS = 4
    OVERFLOW_LASTS_SECONDS = 5  # after the last request that needed it

# Reasons for every allocation to take the slow path.
cdef enum:
    MOVING = 1      # A sleep or a wake is under way.
    TIMER_ASKS = 2  # for fences on the free lists

# The blocks freed on one timeline, each with the epoch of its free. That timeline can have them again at
# once. They become idle, and anyone's, when its gate has passed the epoch.
cdef struct StreamList:
    Entry entry           # its key is the timeline plus the tier
    int tier
    StreamList* previous  # in its ring
    StreamList* next
    Timeline* timeline    # retained
    uint64_t newest       # the highest epoch
    uint64_t swept        # no epoch this low is left
    QuickLists quick
    FreeSet blocks

cdef struct Ring:
    StreamList* first  # the next to be reclaimed, or NULL
    size_t count

# Addresses of the heap whose pages are in a span too.
cdef struct Piece:
    uintptr_t address
    size_t size
    size_t offset  # from the span's start
    Block* block   # live while the span's block lies on this piece

# Pages from several places in the heap, side by side at fresh addresses: see spans.pyx.
cdef struct Span:
    Block block          # The one allocation that it can hold, which always begins at `block.address`.
    Span* next           # a newer one of the same region
    Region* region
    Range* range
    size_t least         # the smallest request that it serves,
    size_t size          # and the largest
    size_t least_needed  # A smaller request gets it only if there is no other place.
    uintptr_t mapped_to
    uintptr_t top        # where the heap's pages ended when it was made
    bint is_live
    uint64_t last_use    # a reading of `SpanCounts.uses`
    Timeline* gate       # Retained. No work uses the span once this has passed `epoch`.
    uint64_t epoch
    int pins             # While it has any, its mappings below `pinned_to` stay.
    uintptr_t pinned_to
    int piece_count
    int next_to_check    # an index of `pieces`
    Piece* pieces        # from the highest address to the lowest

cdef struct SpanCounts:
    size_t spans
    size_t addresses
    size_t mappings
    uint64_t uses
    double recent        # how many were made lately, as it stood
    uint64_t recent_at   # after this many allocations

# A heap with its own addresses and free lists. Regions share no page, only the arena's budget and lock.
cdef struct Region:
    Entry entry               # its key is the tag
    Region* next
    State* state
    size_t used               # by live allocations, if it is named
    uint64_t drops            # how often its contents may have been dropped
    StreamList* last_list     # the one used last, or NULL
    size_t least_span         # the lowest `least_needed`
    Span* spans               # the oldest
    Table lists
    Ring streams
    Ring graphs               # Reclaiming gets nothing from these lists while their graphs live.
    Ring away                 # the lists of the other tiers
    uint64_t graphs_seen      # `graphs_gone` when they were last reclaimed
    size_t list_limit         # With this many streams, a new one first has the finished lists cleared away.
    size_t freed              # the bytes put in lists since they were last reclaimed
    size_t least_grown_for    # the smallest large request that added pages lately, or 0
    size_t address_space[2]   # reserved so far for each zone
    Heap heap

cdef struct State:
    Shrinker shrinker
    DeferredOp retirement
    PageTable pages

    Lock lock           # protects every field below; the Python object uses it as its own
    size_t limit
    uint64_t reserved   # includes what is being mapped or unmapped; also read atomically
    uint64_t peak_reserved
    uint64_t most_live  # the peak that the slow path has seen; also read atomically
    uint64_t asleep     # the bytes of the pages in that tier; also read atomically
    size_t overflowed   # the bytes of the pages in that tier
    int detours
    bint releases_idle
    double release_after
    double last_query   # by the timer, which alone uses it
    size_t overflow     # the most that may overflow
    double last_overflow
    size_t headroom
    size_t safe_ceiling  # of the reserved bytes: the device has room for it
    double room_lasts_until
    size_t slab_bits    # those of every slab's address so far, which show how the upstream aligns
    int in_transit      # blocks that are being mapped or given back outside the lock
    int spare_count
    StreamList* spare_lists[SPARE_LISTS]  # empty ones, as clearing a new list takes as long as a driver call
    size_t unchecked    # slow calls since the heap was last checked, where assertions are on
    bint has_regions
    bint makes_spans
    SpanCounts span_counts
    Table named         # regions
    Region region       # for what is in none, and the head of the list of all


cdef inline bint is_span(Block* block) noexcept nogil:
    """Under the lock: whether a live block is the first field of a `Span`."""
    return block.before == block


cdef inline bint has_slabs(State* state) noexcept nogil:
    return state.pages.backing.upstream != NULL


cdef inline bint is_ordinary_host_memory(State* state) noexcept nogil:
    return not state.pages.backing.from_driver and not has_slabs(state)


cdef inline bint wait_for_moves(State* state) noexcept nogil:
    """Under the lock: leave it for as long as live pages are moving. Returns whether it was left."""
    cdef bint has_waited = False
    while state.detours & MOVING:
        has_waited = True
        unlock(&state.lock)
        nap(200)
        lock(&state.lock)
    return has_waited


cdef inline bint is_overflowing(State* state) noexcept nogil:
    return state.overflowed and now() < state.last_overflow + <double>OVERFLOW_LASTS_SECONDS
