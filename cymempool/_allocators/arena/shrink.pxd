from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.heap cimport Block
from cymempool._allocators.arena.state cimport State
from cymempool._base.status cimport Status


# How much idle memory to pick, and which addresses to leave alone.
cdef struct Quota:
    size_t wanted
    size_t most
    uintptr_t spared_from
    uintptr_t spared_to


cdef Block* pick_idle(State* state, Quota quota) noexcept nogil
cdef Status give_back(State* state, Block* picked) noexcept nogil
cdef Status shrink_to(State* state, size_t size, bint may_go_below) noexcept nogil
