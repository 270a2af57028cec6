# The declarations of hooks.h, and how a hook reports a failure.

from libc.stdint cimport int64_t, uintptr_t

from cymempool._base.status cimport Status


cdef extern from "hooks.h" nogil:
    enum:
        SUCCESS "CYM_TORCH_OK"
        OUT_OF_MEMORY "CYM_TORCH_OUT_OF_MEMORY"
        FAILURE "CYM_TORCH_FAILED"
        NOT_OURS "CYM_TORCH_NOT_OURS"
        ERROR_SIZE "CYM_TORCH_ERROR_SIZE"
        ROUNDING "CYM_TORCH_ROUNDING"
        SMALL_WORKSPACE "CYM_TORCH_SMALL_WORKSPACE"

    ctypedef struct TorchStream "cym_torch_stream":
        void* handle
        int device
        int lasts

    ctypedef struct Amount "cym_torch_amount":
        int64_t count
        int64_t bytes
        int64_t requested

    ctypedef struct Tally "cym_torch_tally":
        Amount current
        Amount peak
        Amount added
        Amount removed

    ctypedef struct TorchStats "cym_torch_stats":
        Tally allocated
        Tally active
        Tally reserved
        int64_t idle
        int64_t retries

    enum:
        TENSOR "CYM_TORCH_TENSOR"
        SEGMENT "CYM_TORCH_SEGMENT"
        PENDING "CYM_TORCH_PENDING"
        PAGE "CYM_TORCH_PAGE"

    ctypedef struct TorchBlock "cym_torch_block":
        uintptr_t address
        size_t size
        size_t requested
        void* stream
        int device
        int kind

    ctypedef struct Hooks "cym_torch_hooks":
        int (*allocate)(size_t, const TorchStream*, void**, char*) noexcept nogil
        int (*deallocate)(void*, int*, size_t*) noexcept nogil
        int (*record_stream)(void*, const TorchStream*, char*) noexcept nogil
        void (*empty_cache)() noexcept nogil
        size_t (*largest_block)(int) noexcept nogil
        void (*read_stats)(int, TorchStats*) noexcept nogil
        void (*poll_frees)(int) noexcept nogil
        void (*reset_peaks)(int) noexcept nogil
        void (*reset_totals)(int) noexcept nogil
        double (*get_fraction)(int) noexcept nogil
        int (*set_fraction)(double, int, char*) noexcept nogil
        int (*grant_access)(int, int, char*) noexcept nogil
        void (*set_stream_lister)(void (*)(int) noexcept nogil) noexcept nogil
        int (*add_stream)(const TorchStream*) noexcept nogil
        void (*begin_capture)(const TorchStream*) noexcept nogil
        void (*end_capture)(const TorchStream*) noexcept nogil
        int (*allocate_segment)(size_t, const TorchStream*, void**, char*) noexcept nogil
        void (*free_segment)(void*, void*) noexcept nogil
        int (*note_graph)(void**, const TorchStream*, char*) noexcept nogil
        void (*forget_graphs)(void*) noexcept nogil
        void (*count_private)(int, const Amount*, const Amount*, int64_t) noexcept nogil
        void (*collect_later)(int, int (*)() noexcept nogil) noexcept nogil
        int (*find)(void*, int, TorchBlock*) noexcept nogil
        size_t (*list_blocks)(int, TorchBlock*, size_t) noexcept nogil
        size_t (*list_pages)(int, TorchBlock*, size_t) noexcept nogil
        void (*bar_overflow)(int) noexcept nogil
        void* (*drop_gil)() noexcept nogil
        void (*retake_gil)(void*) noexcept nogil


cdef int explain(Status status, char* error) noexcept nogil
cdef int report(failure, char* error) noexcept
