from cymempool._allocators.arena.heap cimport Block, FreeSet, give
from cymempool._allocators.arena.state cimport Lane, State
from cymempool._base.table cimport table_find
from cymempool._core.siblings cimport Outlook
from cymempool._driver.timeline cimport Timeline, ticket


cdef enum:
    FEW_LANES = 16

cdef Lane* add_lane(State* state, Timeline* timeline) noexcept nogil
cdef void reclaim(State* state, Timeline* skipped) noexcept nogil
cdef Outlook outlook_of(State* state) noexcept nogil


# These are called under the lock.

cdef inline Lane* find_lane(State* state, Timeline* timeline) noexcept nogil:
    if state.last_lane == NULL or state.last_lane.timeline != timeline:
        state.last_lane = <Lane*>table_find(&state.lanes, <size_t>timeline)
    return state.last_lane


cdef inline FreeSet* blocks_of(State* state, Timeline* timeline) noexcept nogil:
    cdef Lane* lane = find_lane(state, timeline)
    return &lane.blocks if lane != NULL else NULL


cdef inline bint put_in_lane(State* state, Block* block, Timeline* timeline) noexcept nogil:
    cdef Lane* lane = find_lane(state, timeline)
    if lane == NULL:
        lane = add_lane(state, timeline)
        if lane == NULL:
            return False
    lane.newest = ticket(timeline)
    give(&state.heap, &lane.blocks, block, lane.newest)
    return True
