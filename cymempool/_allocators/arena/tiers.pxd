# Keeping the free bytes of pages that are off the device apart from the rest, and noting when pages were last
# used. All of it is under the lock.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._allocators.arena.backing cimport Page
from cymempool._allocators.arena.heap cimport ASLEEP, NATIVE, OVERFLOW, Block
from cymempool._allocators.arena.state cimport Region, State
from cymempool._base.atomic cimport store
from cymempool._streams.timeline cimport Timeline


cdef bint put_back(Region* region, Block* block, Timeline* timeline) noexcept nogil
cdef void note_use(State* state, uintptr_t address, size_t size) noexcept nogil
cdef void put_in_tiers(Region* region, Block* block, Timeline* timeline, uint64_t epoch) noexcept nogil
cdef void sort_into_tiers(Region* region) noexcept nogil


cdef inline int tier_of(State* state, Page* page) noexcept nogil:
    return ASLEEP if page.is_asleep else NATIVE if page.location == state.pages.backing.location else OVERFLOW


cdef inline void count_page(State* state, Page* page, long sign) noexcept nogil:
    """Add a page, as it is now, to the arena's figures, or take it out."""
    if page.location == state.pages.backing.location:
        store(&state.reserved, state.reserved + sign * page.size)
    if tier_of(state, page) == ASLEEP:
        store(&state.asleep, state.asleep + sign * page.size)
    elif tier_of(state, page) == OVERFLOW:
        state.overflowed += sign * page.size
