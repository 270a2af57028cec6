from cymempool._allocators.arena.state cimport State
from cymempool._core.backend cimport Backend


# Under the lock.
cdef void note_use_of_all(State* state) noexcept nogil

cdef void answer_timer(State* state) noexcept nogil
cdef void release_idle(Backend arena, State* state) noexcept
