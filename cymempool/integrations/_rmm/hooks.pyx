"""The functions of hooks.h. They take the GIL only to find a new pool, to release an old one, on failure, and
for a pool that has a use for Python.

RMM orders a free after every use, and may have destroyed the allocation's stream by then.
"""

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uintptr_t
from libc.stdio cimport snprintf

from cymempool._base.atomic cimport load
from cymempool._base.compiler cimport likely, unlikely
from cymempool._base.gil cimport is_python_thread
from cymempool._base.lock cimport Lock, guard_across_fork, lock, unlock
from cymempool._base.records cimport Records, drop_record, new_record, stock
from cymempool._base.status cimport NO_RECORDS, OK, TOO_LARGE, WRONG_DEVICE, Status, is_out_of_memory
from cymempool._base.table cimport Entry, Table, table_insert, table_link_to, table_unlink
from cymempool._core.allocate cimport alloc
from cymempool._core.backend cimport (
    MAX_ALIGNMENT,
    MAY_RECOVER,
    MAY_RUN_PYTHON,
    MAY_WAIT,
    SIZE_BITS,
    Allocation,
    Backend,
)
from cymempool._core.deferred cimport drain
from cymempool._core.free cimport free_allocation
from cymempool._core.out_of_memory cimport raise_failure
from cymempool._core.record_stream cimport move_to
from cymempool._core.usage cimport OWNER_RMM
from cymempool._driver.cuda cimport CUstream, driver_status
from cymempool._streams.capture cimport is_in_a_capture
from cymempool._streams.lookup cimport timeline_of_handle
from cymempool._streams.timeline cimport Timeline, immediate, release
from cymempool.integrations._blocks cimport pool_of
from cymempool.integrations._bridge.failures cimport is_python_running, write_failure
from cymempool.integrations._bridge.pool_refs cimport (
    PoolRef,
    current_pool,
    open_pool,
    pool_refs_ending,
    release_pool,
)

from cymempool._allocators.arena.arena import Arena
from cymempool._base.errors import device_mismatch


cdef extern from "Python.h" nogil:
    bint PyObject_TypeCheck(PyObject*, PyTypeObject*)

cdef extern from "hooks.h" nogil:
    enum:
        SUCCESS "CYM_RMM_OK"
        OUT_OF_MEMORY "CYM_RMM_OUT_OF_MEMORY"
        FAILURE "CYM_RMM_FAILED"
        ERROR_SIZE "CYM_RMM_ERROR_SIZE"

    ctypedef struct Hooks "cym_rmm_hooks":
        int (*allocate)(int, size_t, size_t, void*, int, void**, char*) noexcept nogil
        int (*deallocate)(int, void*, void*, char*) noexcept nogil

cdef enum:
    LEAST_ALIGNMENT = 256  # RMM's promise, whatever is asked for

cdef struct Record:
    Entry entry  # Its key is the address.
    Allocation allocation
    PoolRef* ref  # retained

cdef PyTypeObject* arena_type = <PyTypeObject*>Arena
cdef Lock records_lock
cdef Table table
cdef Records records
guard_across_fork(&records_lock)


cdef int allocate(
    int device, size_t size, size_t alignment, void* stream, int is_sync, void** ptr, char* error
) noexcept nogil:
    cdef Record record
    cdef int code = SUCCESS
    ptr[0] = NULL
    if unlikely(alignment - 1 >= MAX_ALIGNMENT or alignment & (alignment - 1)):
        snprintf(error, ERROR_SIZE, "cymempool: the alignment %zu is no power of two up to 2**30", alignment)
        return FAILURE
    if size == 0:
        return SUCCESS
    record.ref = current_pool(OWNER_RMM, device)
    if unlikely(record.ref == NULL):
        code = find_pool(device, &record.ref, error) if is_python_running() else refuse_at_exit(error)
        if code != SUCCESS:
            return code
    code = fill(&record, size, max(alignment, <size_t>LEAST_ALIGNMENT), stream, is_sync, error)
    if likely(code == SUCCESS):
        ptr[0] = <void*>record.allocation.ptr
    else:
        release_pool(record.ref)
    return code


cdef inline int fill(
    Record* record, size_t size, size_t alignment, void* stream, bint is_sync, char* error
) noexcept nogil:
    """Allocate from the record's pool, and keep the record."""
    cdef void* pool = record.ref.pool
    cdef Timeline* timeline = &immediate
    cdef Status status = driver_status()
    if likely(status == OK and not is_sync):
        status = timeline_of_handle(<CUstream>stream, record.ref.op.device, &timeline)
    if unlikely(status != OK):
        return explain(<Backend>pool, status, size, &immediate, error)
    if unlikely(load(&pool_refs_ending)) and is_python_thread() and not is_in_a_capture(timeline):
        drain(<Backend>pool, MAY_RUN_PYTHON)
    cdef int code = serve(<Backend>pool, size, alignment, timeline, &record.allocation, error)
    if unlikely(code != SUCCESS or record.allocation.retains_timeline):
        release(timeline)
        if code != SUCCESS:
            return code
    record.allocation.retains_timeline = True
    if likely(keep_record(record)):
        return SUCCESS
    free_allocation(<Backend>pool, &record.allocation, False)
    return explain(<Backend>pool, NO_RECORDS, size, &immediate, error)


cdef inline int serve(
    Backend pool, size_t size, size_t alignment, Timeline* timeline, Allocation* allocation, char* error
) noexcept nogil:
    if unlikely(size >> SIZE_BITS):
        return explain(pool, TOO_LARGE, size, timeline, error)
    cdef bint is_known = is_python_thread()
    cdef int rights = MAY_WAIT | MAY_RECOVER | (MAY_RUN_PYTHON if pool._needs_python else 0)
    cdef Status status
    if likely(is_known) or not pool._needs_python:
        if unlikely(is_debug_arena(pool)) and is_known and is_python_running():
            with gil:  # Only then does it note the line that allocates.
                status = alloc(pool, size, alignment, timeline, OWNER_RMM, rights, allocation)
        else:
            status = alloc(pool, size, alignment, timeline, OWNER_RMM, rights if is_known else 0, allocation)
        if likely(status == OK):
            return SUCCESS
        if is_known or not is_out_of_memory(status):
            return explain(pool, status, size, timeline, error)
    if not is_python_running():
        return refuse_at_exit(error)
    # RMM's Python resources take the GIL on any thread, so its callers release it. A thread that C++ has
    # started can therefore become one of Python's for a while, and reach the collector and the handler.
    with gil:
        with nogil:
            return serve(pool, size, alignment, timeline, allocation, error)


cdef inline bint is_debug_arena(Backend pool) noexcept nogil:
    return not pool._caches and PyObject_TypeCheck(<PyObject*>pool, arena_type)


cdef int deallocate(int device, void* ptr, void* stream, char* error) noexcept nogil:
    cdef Record record
    cdef Timeline* timeline = NULL
    if ptr == NULL or driver_status():
        return SUCCESS
    if unlikely(not take_out_record(<uintptr_t>ptr, device, &record)):
        snprintf(error, ERROR_SIZE, "it did not come from this memory resource, or has already been freed")
        return FAILURE
    cdef Status status = timeline_of_handle(<CUstream>stream, device, &timeline)
    if likely(status == OK):
        if unlikely(timeline.device != device):
            status = WRONG_DEVICE
        elif timeline != record.allocation.timeline:
            status = move_to(&record.allocation, timeline, False)
        release(timeline)
    if unlikely(status != OK):
        keep_record(&record)
        if not is_python_running():
            return SUCCESS
        snprintf(error, ERROR_SIZE, "the stream %p cannot be used on device %d", stream, device)
        return FAILURE
    if unlikely((<Backend>record.ref.pool)._needs_python) and is_python_running():
        free_in_python(<Backend>record.ref.pool, &record.allocation)
    else:
        free_allocation(<Backend>record.ref.pool, &record.allocation, False)
    release_pool(record.ref)
    return SUCCESS


cdef void free_in_python(Backend pool, Allocation* allocation) noexcept with gil:
    """A C++ destructor can run while an exception is in flight, which the pool's function must not see."""
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &value, &traceback)
    free_allocation(pool, allocation, True)
    PyErr_Restore(kind, value, traceback)


cdef inline bint keep_record(Record* record) noexcept nogil:
    """Copy a record into the table. False if malloc fails."""
    cdef Record* kept = NULL
    record.entry.key = record.allocation.ptr
    lock(&records_lock)
    if likely(stock(&records, sizeof(Record), 1)):
        kept = <Record*>new_record(&records)
        kept[0] = record[0]
        table_insert(&table, &kept.entry)
    unlock(&records_lock)
    return kept != NULL


cdef inline bint take_out_record(uintptr_t ptr, int device, Record* record) noexcept nogil:
    lock(&records_lock)
    cdef Entry** link = table_link_to(&table, ptr)
    cdef Record* kept = <Record*>link[0]
    cdef bint is_found = kept != NULL and kept.ref.op.device == device
    if likely(is_found):
        record[0] = kept[0]
        table_unlink(&table, link)
        drop_record(&records, kept)
    unlock(&records_lock)
    return is_found


cdef int find_pool(int device, PoolRef** ref, char* error) noexcept with gil:
    try:
        ref[0] = open_pool(OWNER_RMM, device, lambda ordinal: pool_of(ordinal))
    except BaseException as failure:
        return report(failure, error)
    return SUCCESS


cdef int explain(Backend pool, Status status, size_t size, Timeline* timeline, char* error) noexcept nogil:
    if not is_python_running():
        return refuse_at_exit(error)
    with gil:
        try:
            if status == WRONG_DEVICE:
                raise device_mismatch("stream", timeline.device, "memory resource", pool._device)
            raise_failure(pool, status, size, timeline)
        except BaseException as failure:
            return report(failure, error)


cdef int report(failure, char* error) noexcept:
    return OUT_OF_MEMORY if write_failure(failure, "", error, ERROR_SIZE) else FAILURE


cdef int refuse_at_exit(char* error) noexcept nogil:
    snprintf(error, ERROR_SIZE, "cymempool: CUDA cannot be used once the interpreter has begun to exit")
    return FAILURE


cdef Hooks hooks = Hooks(allocate, deallocate)


def table_address():
    """The address of the `cym_rmm_hooks`."""
    return <uintptr_t>&hooks
