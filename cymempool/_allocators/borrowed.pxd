cimport cython

from cymempool._base.status cimport Status
from cymempool._core.allocator cimport Allocator
from cymempool._driver.device cimport Scope


@cython.no_gc_clear
cdef class Borrowed(Allocator):
    cdef int _context_device  # HOST for ordinary host memory, which needs none

    cdef int _place(self, device, memory_type) except -1
    cdef Status _enter(self, Scope* scope) noexcept nogil
    cdef void _leave(self, Scope* scope) noexcept nogil
