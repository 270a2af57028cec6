# What several threads read in every call must share no cache line with what any of them writes, and malloc
# could put anybody's counter next to it. One shared line can make 8 threads no faster than 2.

from libc.string cimport memset

from cymempool._base.bits cimport round_up


cdef extern from "<stdlib.h>" nogil:
    void* aligned_alloc(size_t alignment, size_t size)

cdef enum:
    LINE_PAIR = 128  # the bytes that a processor fetches together


cdef inline void* calloc_on_own_lines(size_t size) noexcept nogil:
    """Zeroed memory for `free`, or NULL."""
    cdef void* memory = aligned_alloc(LINE_PAIR, round_up(size, LINE_PAIR))
    return memset(memory, 0, size) if memory != NULL else NULL
