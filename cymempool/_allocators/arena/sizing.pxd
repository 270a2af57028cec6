# How large new pages and slabs are. All of this is under the lock.

from libc.stdint cimport SIZE_MAX

from cymempool._allocators.arena.heap cimport GRANULE
from cymempool._allocators.arena.placement cimport Plan
from cymempool._allocators.arena.state cimport Region, State
from cymempool._base.bits cimport round_down


# A page costs about 50 us to map whatever its size, and one live byte keeps all of it. So pages get larger as
# the arena does, unless a limit asks for thrift.
cdef enum:
    FIRST_PAGE = 32 << 20
    PAGE_FRACTION = 32      # of the reserved bytes
    LARGEST_PAGE = 128 << 20
    PAGES_PER_LIMIT = 8192  # where granules allow
    NEIGHBOUR_RATIO = 4     # A block should not keep a page that is over so many times its size.

# Blocks merge only within a slab, so slabs get larger than one request as memory is lost between them.
cdef enum:
    FIRST_SHARED_SLAB = 64 << 20
    SLAB_FRACTION = 4       # of the reserved bytes
    LARGEST_SHARED_SLAB = 1 << 30


cdef inline size_t page_size_for(State* state, size_t growth) noexcept nogil:
    cdef size_t size = max((state.reserved + growth) // PAGE_FRACTION, <size_t>FIRST_PAGE)
    size = min(size, <size_t>LARGEST_PAGE, state.limit // PAGES_PER_LIMIT)
    return round_down(size, GRANULE) or GRANULE


cdef inline bint should_split_last_granule(Region* region, Plan* plan, size_t growth) noexcept nogil:
    """Whether the next block may well be a much smaller one, which would begin there and keep the page."""
    if growth < GRANULE * NEIGHBOUR_RATIO or (plan.address + plan.size) % GRANULE == 0:
        return False
    return 0 < region.least_grown_for * NEIGHBOUR_RATIO < min(growth, <size_t>LARGEST_PAGE)


cdef inline void note_growth(Region* region, size_t size) noexcept nogil:
    """A large request has added pages. It is forgotten after a few larger ones."""
    region.least_grown_for = min(size, 2 * region.least_grown_for or SIZE_MAX)


cdef inline size_t shared_slab_size(State* state, size_t used, size_t room) noexcept nogil:
    cdef size_t unused = state.reserved - min(used, <size_t>state.reserved)
    cdef size_t size = max(unused // 2, <size_t>FIRST_SHARED_SLAB)
    size = min(size, <size_t>state.reserved // SLAB_FRACTION, room, <size_t>LARGEST_SHARED_SLAB)
    return round_down(size, GRANULE)
