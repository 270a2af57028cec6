cimport cython
from libc.stdint cimport uint64_t

from cymempool._base.status cimport Status
from cymempool._core.allocator cimport Allocator
from cymempool._core.siblings cimport Sibling
from cymempool._driver.cuda cimport CUmemoryPool, CUmemPool_attribute


# Plain C, as a sibling may be trimming the pool when its Python object goes.
cdef struct PoolState:
    Sibling sibling
    CUmemoryPool handle  # NULL stands for the device's current pool
    int context_device   # whose context and service stream to use
    bint owning


@cython.no_gc_clear
cdef class DriverPool(Allocator):
    cdef PoolState* _pool

    cdef int _attach(self, int device, str memory_type, CUmemoryPool handle, bint owning) except -1
    cdef Status _attribute(self, CUmemPool_attribute which, void* value, bint write) noexcept nogil
    cdef uint64_t _figure(self, CUmemPool_attribute which) noexcept nogil


cdef int open_pool_device(device) except -2
