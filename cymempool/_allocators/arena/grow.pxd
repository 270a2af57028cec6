from cymempool._allocators.arena.heap cimport SMALL_BELOW, Block
from cymempool._allocators.arena.state cimport State
from cymempool._base.status cimport Status
from cymempool._core.contract cimport Request


cdef Status serve(State* state, Request* request, Block** block) noexcept nogil


cdef inline int zone_of(size_t size) noexcept nogil:
    return size < SMALL_BELOW
