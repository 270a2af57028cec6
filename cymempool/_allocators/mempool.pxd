cimport cython

from cymempool._allocators.driver_pool cimport DriverPool
from cymempool._driver.cuda cimport CUmemoryPool
from cymempool._driver.device cimport Scope


@cython.no_gc_clear
cdef class MemPool(DriverPool):
    cdef MemPool _owner             # the object that owns the handle, if this is a view of one of ours
    cdef readonly object _share_id  # names a shareable pool in every process; otherwise None

    cdef int _own(self, int device, str memory_type, CUmemoryPool handle) except -1
    cdef int _view(self, MemPool owner) except -1
    cdef CUmemoryPool _live_handle(self) except NULL
    cdef CUmemoryPool _enter(self, Scope* scope) except NULL
    cdef int _set_access(self, tuple devices, bint allowed) except -1
    cdef int _open_to_devices(self) except -1


cdef MemPool owner_of(CUmemoryPool handle)
