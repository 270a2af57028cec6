from libc.stdint cimport uint64_t

from cymempool._core.deferred cimport DeferredOp


# A reference to a pool that can be taken and given up without the GIL.
cdef struct PoolRef:
    DeferredOp op  # gives up the reference, once the last holder has gone
    PoolRef* next
    void* pool
    uint64_t references
    int owner
    size_t held  # by PyTorch's tensors and segments; under the lock of the figures


cdef uint64_t pool_refs_ending  # atomic: those whose op waits for the GIL

cdef PoolRef* current_pool(int owner, int device) noexcept nogil
cdef PoolRef* open_pool(int owner, int device, find) except NULL
cdef PoolRef* pool_after(int owner, int device, PoolRef* previous) noexcept nogil
cdef void release_pool(PoolRef* ref) noexcept nogil
