# The free list of `Buffer` objects, which saves a quarter of the time of an allocation and its free.
#
# A dead buffer that the collector does not know of is kept, blank and with no references, and is brought
# back for the next allocation. That takes the place of Cython's `tp_dealloc`, and goes beyond what CPython
# promises. CFLAGS=-DCYMEMPOOL_NO_BUFFER_FREE_LIST turns it off.

from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from cymempool._base.compiler cimport unlikely
from cymempool._core.allocate cimport alloc_or_raise
from cymempool._core.backend cimport Backend
from cymempool._core.buffer cimport Buffer, new_buffer
from cymempool._streams.stream cimport Stream


cdef extern from *:
    """
    /* In a free-threaded or a debug build, a dead object cannot simply be used again. */
    #if defined(CYMEMPOOL_NO_BUFFER_FREE_LIST) || defined(Py_GIL_DISABLED) || defined(Py_DEBUG)
    #define CYM_MOST_DEAD_BUFFERS 0
    #else
    #define CYM_MOST_DEAD_BUFFERS 4096
    #endif
    #define cym_has_weak_references(o) (*(PyObject **)((char *)(o) + Py_TYPE(o)->tp_weaklistoffset) != NULL)
    """
    const size_t MOST_DEAD_BUFFERS "CYM_MOST_DEAD_BUFFERS"
    bint has_weak_references "cym_has_weak_references"(PyObject* referent)

# The buffers are linked through their cookies, under the GIL.
cdef struct BufferList:
    PyObject* first
    size_t count

cdef BufferList dead_buffers


cdef inline void keep_dead(PyObject* dead) noexcept:
    (<Buffer>dead)._allocator = None
    (<Buffer>dead)._stream = None
    (<Buffer>dead)._allocation.cookie = <uintptr_t>dead_buffers.first
    dead_buffers.first = dead
    dead_buffers.count += 1


cdef inline Buffer allocate_new_buffer(Backend backend, size, Stream stream, alignment, int owner):
    cdef Buffer buffer = new_buffer(backend, stream)
    alloc_or_raise(backend, size, stream, alignment, owner, &buffer._allocation)
    return buffer


cdef inline Buffer allocate_buffer(Backend backend, size, Stream stream, alignment, int owner):
    """Counting a reference up and at once down stalls the processor.

    So a dead buffer takes its references first, well before the caller drops its own, and gets its one last.
    """
    cdef PyObject* dead = dead_buffers.first
    if unlikely(dead == NULL or not backend._is_acyclic):
        return allocate_new_buffer(backend, size, stream, alignment, owner)
    dead_buffers.first = <PyObject*>(<Buffer>dead)._allocation.cookie
    dead_buffers.count -= 1
    (<Buffer>dead)._allocator = backend
    (<Buffer>dead)._stream = stream
    cdef bint has_failed = True
    try:
        has_failed = alloc_or_raise(backend, size, stream, alignment, owner, &(<Buffer>dead)._allocation)
    finally:  # Unlike `except`, this costs nothing when there is no error.
        if has_failed:
            keep_dead(dead)
    return <Buffer>dead
