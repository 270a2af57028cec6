from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.state cimport State
from cymempool._driver.timeline cimport Timeline


# None of these is called under the lock.

cdef void note_collision(State* state, void* argument, Timeline* timeline) noexcept nogil
cdef uintptr_t allocate_in_branch(State* state, size_t size, void* argument) noexcept nogil
cdef bint free_in_branch(State* state, uintptr_t ptr, void* argument, bint on_its_own) noexcept nogil
