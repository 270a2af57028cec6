# Replacing the memory behind live addresses. The caller has stopped all work on them and all allocations, has
# marked their pages as in transit, and is inside `begin_change`.
#
# After a failure each page has either moved or stayed, and none has lost its contents.

from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.backing cimport Page
from cymempool._allocators.arena.state cimport State
from cymempool._base.status cimport Status


cdef struct Move:
    uintptr_t address  # the page's home
    Page* page   # in the page table
    Page* other  # Its replacement. Afterwards the caller disposes of it: the old memory, or the unused.
    uintptr_t alias
    bint is_queued


cdef Status relocate(State* state, Move* moves, size_t count, size_t* moved) noexcept nogil
cdef Status drop_pages(State* state, Move* moves, size_t count, size_t* moved) noexcept nogil
cdef Status reattach(State* state, Move* move) noexcept nogil
cdef void set_state(State* state, Page* page, bint is_asleep, bint is_detached) noexcept nogil
