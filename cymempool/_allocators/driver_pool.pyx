"""Allocation from the driver's stream-ordered pools, with no cache in front."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.status cimport CLOSED, NO_MEMORY, OK
from cymempool._core.contract cimport IN_STREAM_ORDER, Grant, Request
from cymempool._core.siblings cimport NOTHING, Outlook, enrol, leave
from cymempool._driver cimport cuda
from cymempool._driver.device cimport HOST, Scope, attribute, enter_device, leave_device, open_device
from cymempool._driver.identity cimport service_stream
from cymempool._driver.timeline cimport IMMEDIATE, Timeline, synchronize, usable_handle

from cymempool._base.errors import UnsupportedError


@cython.no_gc_clear
cdef class DriverPool(Allocator):
    """What `MemPool` and `cuda-async` share."""

    def __dealloc__(self):
        if self._pool != NULL:
            leave(&self._pool.sibling)

    cdef int _attach(self, int device, str memory_type, CUmemoryPool handle, bint owning) except -1:
        """Open the allocator on a pool. An owned pool is destroyed with it, even if this fails."""
        cdef PoolState* pool = <PoolState*>calloc(1, sizeof(PoolState))
        if pool == NULL:
            raise MemoryError()
        pool.sibling = Sibling(NULL, NULL, 0, device, give_back, destroy)
        pool.handle = handle
        pool.context_device = max(device, 0)
        pool.owning = owning
        enrol(&pool.sibling)
        self._pool = pool
        self._sibling = &pool.sibling
        self._freeing = IN_STREAM_ORDER
        open_device(pool.context_device)
        return self._open(device, memory_type)

    cdef Status _allocate(self, Request* request, Grant* grant) noexcept nogil:
        cdef Timeline* timeline = request.timeline
        cdef cuda.CUdeviceptr ptr = 0
        cdef Scope scope
        cdef Status status = enter_stream(self._pool, &timeline, &scope)
        if status != OK:
            return status
        if self._pool.handle == NULL:
            status = cuda.cuMemAllocAsync(&ptr, request.size, timeline.handle)
        else:
            status = cuda.cuMemAllocFromPoolAsync(&ptr, request.size, self._pool.handle, timeline.handle)
        if status == OK and timeline != request.timeline:
            status = synchronize(timeline)
            if status != OK:
                cuda.cuMemFreeAsync(ptr, timeline.handle)
        leave_device(&scope)
        grant[0] = Grant(ptr, ptr)
        return NO_MEMORY if cuda.result_of(status) == cuda.CUDA_ERROR_OUT_OF_MEMORY else status

    cdef Status _deallocate(self, uintptr_t cookie, size_t size, Timeline* timeline) noexcept nogil:
        cdef Scope scope
        cdef Status status = enter_stream(self._pool, &timeline, &scope)
        if status == OK:
            status = cuda.cuMemFreeAsync(cookie, usable_handle(timeline))
            leave_device(&scope)
        return status

    cdef Status _trim(self, size_t keep) noexcept nogil:
        return trim(self._pool, keep) if self._pool != NULL else OK

    cdef Status _attribute(self, CUmemPool_attribute which, void* value, bint write) noexcept nogil:
        if self._pool == NULL:
            return CLOSED
        cdef Scope scope
        cdef CUmemoryPool handle = NULL
        cdef Status status = enter_pool(self._pool, &scope, &handle)
        if status != OK:
            return status
        if write:
            status = cuda.cuMemPoolSetAttribute(handle, which, value)
        else:
            status = cuda.cuMemPoolGetAttribute(handle, which, value)
        leave_device(&scope)
        return status

    cdef uint64_t _figure(self, CUmemPool_attribute which) noexcept nogil:
        """0 if the driver no longer answers: figures also go into errors and traces, which must not fail."""
        cdef uint64_t value = 0
        self._attribute(which, &value, False)
        return value

    cdef size_t _reserved(self) noexcept nogil:
        return self._figure(cuda.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)

    cdef size_t _peak_reserved(self) noexcept nogil:
        return self._figure(cuda.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)

    cdef Status _reset_peak_reserved(self) noexcept nogil:
        cdef uint64_t zero = 0
        return self._attribute(cuda.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero, True)


@cython.final
@cython.no_gc_clear
cdef class AsyncAllocator(DriverPool):
    """`cuMemAllocAsync`: the device's current driver pool, with its settings left alone."""

    def __init__(self, device=None):
        self._check_unopened()
        self._attach(open_pool_device(device), "cuda", NULL, False)


cdef int open_pool_device(device) except -2:
    cdef int ordinal = open_device(device)
    if ordinal == HOST:
        raise ValueError("this driver pool holds device memory, so it needs a device and not HOST")
    if not attribute(ordinal, cuda.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
        raise UnsupportedError(f"device {ordinal} has no stream-ordered memory pools; use an Arena")
    return ordinal


cdef Status enter_stream(PoolState* pool, Timeline** timeline, Scope* scope) noexcept nogil:
    """The driver needs a stream even for SYNC, so the service stream takes its place."""
    cdef Status status = service_stream(pool.context_device, timeline) if timeline[0].kind == IMMEDIATE else OK
    return status or enter_device(timeline[0].device, scope)


cdef Status enter_pool(PoolState* pool, Scope* scope, CUmemoryPool* handle) noexcept nogil:
    handle[0] = pool.handle
    cdef Status status = cuda.cuDeviceGetMemPool(handle, pool.context_device) if pool.handle == NULL else OK
    return status or enter_device(pool.context_device, scope)


cdef Status trim(PoolState* pool, size_t keep) noexcept nogil:
    cdef Scope scope
    cdef CUmemoryPool handle = NULL
    cdef Timeline* service = NULL
    cdef Status status = service_stream(pool.context_device, &service) or enter_pool(pool, &scope, &handle)
    if status != OK:
        return status
    cdef void* dropped = drop_gil()
    # The driver counts a free as done only once the host has seen its stream finish.
    if cuda.cuStreamQuery(service.handle) == OK:
        status = synchronize(service)
    status = status or cuda.cuMemPoolTrimTo(handle, keep)
    retake_gil(dropped)
    leave_device(&scope)
    return status


cdef Outlook give_back(Sibling* sibling) noexcept nogil:
    trim(<PoolState*>sibling, 0)
    return NOTHING


cdef void destroy(Sibling* sibling) noexcept nogil:
    cdef PoolState* pool = <PoolState*>sibling
    cdef Scope scope
    if pool.owning and enter_device(HOST, &scope) == OK:
        cuda.cuMemPoolDestroy(pool.handle)  # returns at once; frees in flight keep their memory
        leave_device(&scope)
    free(pool)
