cimport cython

from cymempool._driver.cuda cimport CUevent, CUstream


@cython.final
cdef class Event:
    cdef CUevent _handle  # NULL for an event of the host stream, which has always passed
    cdef int _device


cdef Event record_event(int device, CUstream stream)
