"""The `MemPool` allocator."""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t
from libc.string cimport memset

from cymempool._allocators.driver_pool cimport DriverPool, open_pool_device
from cymempool._base.status cimport Status
from cymempool._driver cimport cuda
from cymempool._driver.device cimport Scope, enter_device, leave_device
from cymempool._driver.failure cimport check

from cymempool._base.sizes import parse_size
from cymempool._driver.device import device_capacity


@cython.no_gc_clear
cdef class MemPool(DriverPool):
    """A driver pool (`CUmemoryPool`), destroyed with its last holder.

    At each synchronization the driver gives back what is idle above `release_threshold`.
    None keeps everything.
    """

    def __init__(self, device=None, *, release_threshold=None):
        self._check_unopened()
        cdef int ordinal = open_pool_device(device)
        cdef uint64_t threshold = UINT64_MAX
        if release_threshold is not None:
            threshold = parse_size(release_threshold, lambda: device_capacity(ordinal))
        cdef cuda.CUmemPoolProps properties
        memset(&properties, 0, sizeof(properties))
        properties.allocType = cuda.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        cdef cuda.CUmemoryPool handle = NULL
        cdef Scope scope
        check(enter_device(ordinal, &scope))
        cdef Status status = cuda.cuMemPoolCreate(&handle, &properties)
        leave_device(&scope)
        check(status)
        self._attach(ordinal, "cuda", handle, True)
        check(self._attribute(cuda.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold, True))

    @staticmethod
    def default(device=None):
        """The device's default pool. It is never destroyed, and its settings are left as they are."""
        cdef int ordinal = open_pool_device(device)
        cdef cuda.CUmemoryPool handle = NULL
        check(cuda.cuDeviceGetDefaultMemPool(&handle, ordinal))
        cdef MemPool pool = MemPool.__new__(MemPool)
        pool._attach(ordinal, "cuda", handle, False)
        return pool

    @property
    def handle(self):
        """The `CUmemoryPool` as an integer."""
        return <size_t>self._pool.handle if self._pool != NULL else 0
