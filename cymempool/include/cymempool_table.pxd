# cymempool.h for Cython. Put `cymempool.get_include()` on the include paths of both Cython and
# the C compiler, then `from cymempool_table cimport cymempool_allocator`.

from libc.stdint cimport int32_t, uint32_t


cdef extern from "cymempool.h" nogil:
    const char* CYMEMPOOL_CAPSULE_NAME
    void* CYMEMPOOL_SYNC
    void* CYMEMPOOL_ALLOCATION_STREAM

    enum:
        CYMEMPOOL_TABLE_VERSION

        CYMEMPOOL_OK
        CYMEMPOOL_OUT_OF_MEMORY
        CYMEMPOOL_INVALID_ARGUMENT
        CYMEMPOOL_UNKNOWN_POINTER
        CYMEMPOOL_CLOSED
        CYMEMPOOL_UNAVAILABLE
        CYMEMPOOL_FAILED

        CYMEMPOOL_MEMORY_HOST
        CYMEMPOOL_MEMORY_CUDA
        CYMEMPOOL_MEMORY_CUDA_MANAGED
        CYMEMPOOL_MEMORY_CUDA_PINNED

    ctypedef struct cymempool_allocator:
        uint32_t version
        int32_t device
        int32_t memory_type
        void* context
        int (*allocate)(void* context, size_t size, size_t alignment, void* stream, void** ptr) noexcept nogil
        int (*deallocate)(
            void* context, void* ptr, size_t size, size_t alignment, void* stream
        ) noexcept nogil
        int (*record_stream)(void* context, void* ptr, void* stream) noexcept nogil
