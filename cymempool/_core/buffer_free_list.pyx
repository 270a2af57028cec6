"""Putting a dead buffer on the free list."""

from cpython.object cimport PyTypeObject, destructor

from cymempool._base.compiler cimport unlikely
from cymempool._core.backend cimport Allocation
from cymempool._core.deferred cimport keep_alive
from cymempool._core.free cimport free_allocation
from cymempool._core.usage cimport is_observed


cdef inline bint is_usual(PyObject* dead) noexcept:
    """Whether a buffer refers to nothing but its memory, its allocator and its stream.

    A field that is added to `Buffer` must be blank here, or it would pass to the next buffer.
    """
    return (
        (<Buffer>dead)._is_untracked
        and (<Buffer>dead)._allocation.uses == NULL
        and not ((<Buffer>dead)._closed | (<Buffer>dead)._views)
        and (<Buffer>dead)._foreign_streams is None
        and (<Buffer>dead)._written is None
        and not has_weak_references(dead)
    )


cdef void dispose(PyObject* dead) noexcept:
    """Buffer's `tp_dealloc`. With no references left, `dead` must never be put in an object variable.

    No Python code may run here either, as an exception may be in flight. An observer would run some.
    """
    if unlikely(dead_buffers.count >= MOST_DEAD_BUFFERS or not is_usual(dead) or is_observed()):
        cython_dispose(dead)
        return
    cdef PyObject* backend = <PyObject*>(<Buffer>dead)._allocator
    cdef Allocation* allocation = &(<Buffer>dead)._allocation
    if unlikely(free_allocation(<Backend>backend, allocation, False)):
        keep_alive(<Backend>backend)
    allocation.ptr = 0
    keep_dead(dead)


cdef destructor cython_dispose = (<PyTypeObject*>Buffer).tp_dealloc
if MOST_DEAD_BUFFERS:
    (<PyTypeObject*>Buffer).tp_dealloc = <destructor>dispose
