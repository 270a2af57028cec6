"""Allocators that call someone else's code: Python callables, or a C table."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uintptr_t

from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.status cimport CALLBACK_FAILED, CLOSED, EXITING, NO_MEMORY, OK, Status
from cymempool._core.acquire cimport convert_alignment
from cymempool._core.allocator cimport Allocator
from cymempool._core.contract cimport DEFAULT_ALIGNMENT, IN_STREAM_ORDER, Grant, Request
from cymempool._driver.cuda cimport error_name
from cymempool._driver.device cimport HOST, Scope, enter_device, leave_device, open_device
from cymempool._driver.failure cimport check
from cymempool._driver.identity cimport legacy_timeline, service_stream
from cymempool._driver.stream cimport Stream, stream_of_timeline
from cymempool._driver.timeline cimport IMMEDIATE, Timeline, synchronize, usable_handle

import threading

from cymempool._base.errors import CudaError, Error, UnsupportedError
from cymempool._base.sizes import as_integer
from cymempool._core.ctable import MEMORY_TYPES

include "../include/cymempool_table.pxd"

cdef extern from * nogil:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    static __thread int cym_table_failure;
    """
    bint Py_IsFinalizing()
    int table_failure "cym_table_failure"  # what a table's `allocate` last returned on this thread


@cython.no_gc_clear
cdef class Borrowed(Allocator):
    """What the two kinds share. Their code runs with the device's context current, and never at exit."""

    cdef int _context_device  # HOST for ordinary host memory, which needs none

    cdef int _place(self, device, memory_type) except -1:
        if memory_type not in MEMORY_TYPES:
            raise ValueError(f"a memory type is one of {', '.join(MEMORY_TYPES)}, not {memory_type!r}")
        cdef bint on_host = memory_type in ("host", "cuda-pinned")
        cdef int ordinal = HOST if on_host and device is None else open_device(device)
        if on_host and ordinal != HOST:
            raise ValueError(f"{memory_type} memory is on the host, so the device must be HOST, not {device}")
        if ordinal == HOST and not on_host:
            raise ValueError(f'{memory_type} memory needs a device; on HOST, give memory_type="host"')
        self._context_device = open_device(None) if memory_type == "cuda-pinned" else ordinal
        return self._open(ordinal, memory_type)

    cdef Status _enter(self, Scope* scope) noexcept nogil:
        if Py_IsFinalizing():
            return EXITING
        return OK if self._context_device == HOST else enter_device(self._context_device, scope)

    cdef void _leave(self, Scope* scope) noexcept nogil:
        if self._context_device != HOST:
            leave_device(scope)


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

    cdef Status _allocate(self, Request* request, Grant* grant) noexcept nogil:
        cdef Scope scope
        cdef Status status = self._enter(&scope)
        if status == OK:
            with gil:
                status = self._try_to_allocate(request.size, request.timeline, grant)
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

    cdef Status _try_to_allocate(self, size_t size, Timeline* timeline, Grant* grant) noexcept:
        try:
            grant.ptr = grant.cookie = self._call_allocate(size, timeline)
        except MemoryError:
            return NO_MEMORY
        except BaseException as error:
            self._failure.error = error
            return CALLBACK_FAILED
        return OK if grant.ptr else NO_MEMORY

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
            if stream and timeline.kind == IMMEDIATE:
                check(synchronize((<Stream>stream[0]).timeline))
        except BaseException:
            self._free(ptr, size, timeline)
            raise
        return ptr

    cdef void _free(self, uintptr_t ptr, size_t size, Timeline* timeline) noexcept:
        """An exception goes to `sys.unraisablehook`, and the free is not tried again."""
        cdef list functions = self._functions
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
        if timeline.kind == IMMEDIATE and self._context_device != HOST:
            check(service_stream(self._context_device, &timeline))
        elif usable_handle(timeline) != timeline.handle:
            timeline = legacy_timeline(timeline.device)
        return (stream_of_timeline(timeline, None),)

    cdef bint _adopt(self, uintptr_t ptr, size_t size) except -1:
        if self._closed:
            self._raise(CLOSED)
        return self._adopts_foreign and self._claim(ptr)

    cdef int _raise(self, Status status) except -1:
        if status == CALLBACK_FAILED:
            raise self._failure.__dict__.pop("error")
        return Allocator._raise(self, status)


@cython.final
@cython.no_gc_clear
cdef class TableAllocator(Borrowed):
    """An allocator over the `cymempool_allocator` in a capsule."""

    cdef PyObject* _capsule  # held
    cdef const cymempool_allocator* _table

    def __init__(self, capsule):
        self._check_unopened()
        if not PyCapsule_IsValid(capsule, CYMEMPOOL_CAPSULE_NAME):
            raise TypeError(f"the capsule of a C table is named {CYMEMPOOL_CAPSULE_NAME.decode()!r}")
        Py_INCREF(capsule)
        Py_XDECREF(self._capsule)
        self._capsule = <PyObject*>capsule
        self._table = <cymempool_allocator*>PyCapsule_GetPointer(capsule, CYMEMPOOL_CAPSULE_NAME)
        if self._table.version < 1:
            raise UnsupportedError("the C table has version 0; set it to CYMEMPOOL_TABLE_VERSION")
        if self._table.allocate == NULL or self._table.deallocate == NULL:
            raise ValueError("the C table lacks its allocate or its deallocate function")
        if not 0 <= self._table.memory_type < len(MEMORY_TYPES):
            raise ValueError(f"the C table has the unknown memory type {self._table.memory_type}")
        self._freeing = IN_STREAM_ORDER
        self._place(self._table.device, MEMORY_TYPES[self._table.memory_type])

    cdef void _teardown(self) noexcept:
        Allocator._teardown(self)
        if not self._ledger.live_count:  # raw allocations that were never freed stay valid
            Py_XDECREF(self._capsule)

    cdef Status _allocate(self, Request* request, Grant* grant) noexcept nogil:
        global table_failure
        cdef void* stream = stream_argument(request.timeline)
        cdef void* ptr = NULL
        cdef Scope scope
        cdef Status status = self._enter(&scope)
        if status != OK:
            return status
        cdef void* dropped = drop_gil()
        cdef int code = self._table.allocate(
            self._table.context, request.size, DEFAULT_ALIGNMENT, stream, &ptr
        )
        cdef bint misaligned = code == CYMEMPOOL_OK and <uintptr_t>ptr % DEFAULT_ALIGNMENT
        if misaligned:
            self._table.deallocate(self._table.context, ptr, request.size, DEFAULT_ALIGNMENT, stream)
        retake_gil(dropped)
        self._leave(&scope)
        if code == CYMEMPOOL_OUT_OF_MEMORY or (code == CYMEMPOOL_OK and ptr == NULL):
            return NO_MEMORY
        table_failure = code
        grant[0] = Grant(<uintptr_t>ptr, <uintptr_t>ptr)
        return CALLBACK_FAILED if code != CYMEMPOOL_OK or misaligned else OK

    cdef Status _deallocate(self, uintptr_t cookie, size_t size, Timeline* timeline) noexcept nogil:
        cdef Scope scope
        cdef Status status = self._enter(&scope)
        if status != OK:
            return OK if status == EXITING else status
        cdef void* dropped = drop_gil()
        # A failure is not passed on: the free would be tried again, and may have been half done.
        self._table.deallocate(
            self._table.context, <void*>cookie, size, DEFAULT_ALIGNMENT, stream_argument(timeline)
        )
        retake_gil(dropped)
        self._leave(&scope)
        return OK

    cdef int _raise(self, Status status) except -1:
        if status != CALLBACK_FAILED:
            return Allocator._raise(self, status)
        if table_failure == CYMEMPOOL_OK:
            raise ValueError("the C table returned an address that is not aligned as it was asked")
        if table_failure > 0:
            raise CudaError(table_failure, error_name(table_failure), "the C table's allocate")
        if table_failure == CYMEMPOOL_CLOSED:
            return Allocator._raise(self, CLOSED)
        raise Error(f"the C table's allocate failed with status {table_failure} of cymempool.h")


cdef void* stream_argument(Timeline* timeline) noexcept nogil:
    return CYMEMPOOL_SYNC if timeline.kind == IMMEDIATE else <void*>usable_handle(timeline)
