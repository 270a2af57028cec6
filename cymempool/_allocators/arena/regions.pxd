# An arena's regions, and the cookies that lead from a live block back to its region.

from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.heap cimport Block, epoch_of, set_epoch
from cymempool._allocators.arena.state cimport Region, State, is_span
from cymempool._base.atomic cimport load_pointer


# The flags in a cookie.
cdef enum:
    TAGGED = 1   # The block is a named region's. Its `link` is the region, and its epoch the size asked for.
    IN_SPAN = 2  # The block is the first field of a `Span`.

# These are called under the lock.

cdef void init_region(Region* region, State* state, int tag) noexcept nogil
cdef Region* open_region(State* state, int tag) noexcept nogil


cdef inline uintptr_t untagged_cookie(Block* block) noexcept nogil:
    return <uintptr_t>block | (IN_SPAN if is_span(block) else 0)


cdef inline uintptr_t cookie_for(Region* region, Block* block, size_t size) noexcept nogil:
    """Count a block that has just been allocated."""
    cdef uintptr_t cookie = untagged_cookie(block)
    if not region.entry.key:
        return cookie
    region.used += size
    block.link = <Block**>region
    set_epoch(block, size)
    return cookie | TAGGED


cdef inline Block* block_of(uintptr_t cookie) noexcept nogil:
    return <Block*>(cookie & ~<uintptr_t>(TAGGED | IN_SPAN))


cdef inline Region* region_of(State* state, uintptr_t cookie) noexcept nogil:
    return <Region*>block_of(cookie).link if cookie & TAGGED else &state.region


cdef inline void count_freed(uintptr_t cookie) noexcept nogil:
    """Calling it again for the same free does nothing."""
    if cookie & TAGGED:
        (<Region*>block_of(cookie).link).used -= epoch_of(block_of(cookie))
        set_epoch(block_of(cookie), 0)


cdef inline Region* region_after(Region* region) noexcept nogil:
    """Needs no lock, as regions are only ever added."""
    return <Region*>load_pointer(<void**>&region.next)
