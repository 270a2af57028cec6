"""An allocator that calls two Python functions."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t

from cymempool._allocators.adoption cimport claim_address, claim_block, release_address
from cymempool._allocators.borrowed cimport Borrowed
from cymempool._base.status cimport CALLBACK_FAILED, CLOSED, EXITING, NO_MEMORY, OK, Status
from cymempool._core.allocate cimport convert_alignment
from cymempool._core.allocator cimport Allocator
from cymempool._core.backend cimport IN_STREAM_ORDER, BackendBlock, Request
from cymempool._driver.device cimport HOST, Scope
from cymempool._driver.loader cimport check
from cymempool._streams.fence cimport synchronize
from cymempool._streams.lookup cimport service_stream
from cymempool._streams.stream cimport Stream, stream_of_timeline
from cymempool._streams.timeline cimport Timeline, immediate, legacy_timeline, usable_handle

import threading

from cymempool._base.sizes import as_integer


@cython.no_gc_clear
cdef class CustomAllocator(Borrowed):
    """An allocator made of two functions: `allocate(size) -> int` and `deallocate(ptr, size)`.

    `deallocate` is called only once the work that was queued before the free has finished. With
    `stream_ordered` both take a `Stream` as well, and keep to its order themselves. `alignment` is what
    `allocate` guarantees. To say that it has no memory, it raises `MemoryError` or returns 0.
    """

    # The two functions and `_live`. Each live allocation holds a reference to this that the collector cannot
    # see. Otherwise it could clear them before a buffer in the same garbage cycle is freed. It is a list
    # because the collector can clear neither a tuple nor a bound method, and would leak a cycle of those.
    cdef list _functions
    cdef dict _live
    cdef object _failure  # per thread: what `allocate` raised
    cdef public bint _adopts_foreign

    def __init__(
        self, allocate, deallocate, *, device=None, memory_type="cuda", stream_ordered=False, alignment=256
    ):
        self._check_unopened()
        for name, function in (("allocate", allocate), ("deallocate", deallocate)):
            if not callable(function):
                raise TypeError(f"{name} must be callable, not {type(function).__name__}")
        self._alignment = convert_alignment(alignment)
        self._live = {}
        self._functions = [allocate, deallocate, self._live]
        self._failure = threading.local()
        self._adopts_foreign = self._needs_python = True
        if stream_ordered:
            self._freeing = IN_STREAM_ORDER
        self._place(device, memory_type)

    cdef Status _allocate(self, Request* request, BackendBlock* block) noexcept nogil:
        cdef Scope scope
        cdef Status status = self._enter(&scope)
        if status == OK:
            with gil:
                status = self._try_to_allocate(request.size, request.timeline, block)
                if status == OK:
                    claim_block(<void*>self._functions, block.ptr, request.alignment)
            self._leave(&scope)
        return status

    cdef Status _deallocate(self, uintptr_t cookie, size_t size, Timeline* timeline) noexcept nogil:
        cdef Scope scope
        cdef Status status = self._enter(&scope)
        if status == OK:
            with gil:
                self._free(cookie, size, timeline)
            self._leave(&scope)
        return OK if status == EXITING else status

    cdef Status _try_to_allocate(self, size_t size, Timeline* timeline, BackendBlock* block) noexcept:
        try:
            block.ptr = block.cookie = self._call_allocate(size, timeline)
        except MemoryError:
            return NO_MEMORY
        except BaseException as error:
            self._failure.error = error
            return CALLBACK_FAILED
        return OK if block.ptr else NO_MEMORY

    cdef uintptr_t _call_allocate(self, size_t size, Timeline* timeline) except? 0:
        cdef tuple stream = self._stream_argument(timeline)
        ptr = as_integer(self._functions[0](size, *stream), "what a custom allocator's allocate returns")
        if ptr == 0:
            return 0
        if not 0 < ptr <= 2**64 - 1 - <object>size:
            raise ValueError(f"the custom allocator returned {ptr}, which is not an address")
        if not self._claim(ptr):
            raise ValueError(f"the custom allocator returned {ptr:#x}, which is still in use")
        try:
            if ptr % self._alignment:
                raise ValueError(
                    f"the custom allocator returned {ptr:#x}, which is not aligned to {self._alignment} "
                    "bytes; give CustomAllocator the alignment that it does guarantee"
                )
            if stream and timeline == &immediate:
                check(synchronize((<Stream>stream[0]).timeline))
        except BaseException:
            self._free(ptr, size, timeline)
            raise
        return ptr

    cdef void _free(self, uintptr_t ptr, size_t size, Timeline* timeline) noexcept:
        """An exception goes to `sys.unraisablehook`, and the free is not tried again."""
        cdef list functions = self._functions
        release_address(<void*>functions, ptr)
        del self._live[ptr]
        Py_DECREF(functions)
        functions[1](ptr, size, *self._stream_argument(timeline))

    cdef bint _claim(self, ptr) except -1:
        token = object()
        if self._live.setdefault(ptr, token) is not token:
            return False
        Py_INCREF(self._functions)
        return True

    cdef tuple _stream_argument(self, Timeline* timeline):
        """Stream-ordered functions always get a stream that they can use: the service stream for SYNC."""
        if self._freeing != IN_STREAM_ORDER:
            return ()
        if timeline == &immediate and self._context_device != HOST:
            check(service_stream(self._context_device, &timeline))
        elif usable_handle(timeline) != timeline.handle:
            timeline = legacy_timeline(timeline.device)
        return (stream_of_timeline(timeline, None),)

    cdef bint _adopt(self, uintptr_t ptr, size_t size) except -1:
        if self._closed:
            self._raise(CLOSED)
        return self._adopts_foreign and claim_address(<void*>self._functions, ptr) and self._claim(ptr)

    cdef int _raise(self, Status status) except -1:
        if status == CALLBACK_FAILED:
            raise self._failure.__dict__.pop("error")
        return Allocator._raise(self, status)
