"""The least that any allocator can cost from Python: a compiled method that returns an empty object."""

cimport cython


@cython.final
@cython.freelist(64)
cdef class Empty:
    pass


@cython.final
cdef class Floor:
    def allocate(self, size, stream=None, *, alignment=256):
        return Empty.__new__(Empty)
