from cymempool._allocators.arena.branch cimport Branch
from cymempool._allocators.arena.state cimport State


# None of these is called under the arena's lock.

cdef bint may_open(State* state, double moment) noexcept nogil
cdef void close_branch(State* state, Branch* branch, double opened_before) noexcept nogil
cdef void gather(State* state) noexcept nogil
cdef bint begin_shortage(State* state) noexcept nogil
cdef void end_shortage(State* state) noexcept nogil
cdef void gather_old(State* state) noexcept nogil
cdef void free_branches(State* state) noexcept nogil
