"""Finding and making an arena's regions."""

from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport calloc

from cymempool._allocators.arena.state cimport FEW_LISTS
from cymempool._base.atomic cimport store_pointer
from cymempool._base.table cimport table_find, table_insert


cdef void init_region(Region* region, State* state, int tag) noexcept nogil:
    """Set up one whose memory is all zeros."""
    region.entry.key = tag
    region.state = state
    region.list_limit = FEW_LISTS
    region.least_span = SIZE_MAX


cdef Region* open_region(State* state, int tag) noexcept nogil:
    """NULL if malloc fails. Only device memory has regions."""
    if not tag or not state.has_regions:
        return &state.region
    cdef Region* region = <Region*>table_find(&state.named, tag)
    if region == NULL:
        region = <Region*>calloc(1, sizeof(Region))
        if region != NULL:
            init_region(region, state, tag)
            table_insert(&state.named, &region.entry)
            region.next = state.region.next
            store_pointer(<void**>&state.region.next, region)
    return region
