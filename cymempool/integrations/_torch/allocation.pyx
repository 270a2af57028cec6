"""Allocating for PyTorch, within its memory fraction.

The GIL is taken only to find a new pool, to release an old one, and when a request has failed.
"""

from cymempool._base.atomic cimport load
from cymempool._base.bits cimport round_up
from cymempool._base.gil cimport is_python_thread
from cymempool._base.status cimport NO_RECORDS, OK, TOO_LARGE, WRONG_DEVICE, Status
from cymempool._core.allocate cimport alloc
from cymempool._core.backend cimport MAY_RECOVER, MAY_RUN_PYTHON, MAY_WAIT, SIZE_BITS, Backend
from cymempool._core.deferred cimport drain
from cymempool._core.out_of_memory cimport raise_failure
from cymempool._core.usage cimport OWNER_TORCH, holding_of
from cymempool._driver.cuda cimport driver_status
from cymempool._driver.device cimport MAX_DEVICES
from cymempool._streams.capture cimport is_in_a_capture
from cymempool._streams.timeline cimport Timeline, release
from cymempool.integrations._bridge.failures cimport is_python_running
from cymempool.integrations._bridge.pool_refs cimport (
    PoolRef,
    current_pool,
    open_pool,
    pool_refs_ending,
    release_pool,
)
from cymempool.integrations._torch.figures cimport set_cap
from cymempool.integrations._torch.interface cimport (
    ROUNDING,
    SEGMENT,
    SUCCESS,
    TENSOR,
    explain,
    report,
)
from cymempool.integrations._torch.records cimport Record, free_record, keep_record
from cymempool.integrations._torch.streams cimport find_timeline

from cymempool._base.errors import device_mismatch
from cymempool._base.sizes import format_size
from cymempool._driver.device import device_capacity
from cymempool.integrations._bridge.pool_refs import forget_current
from cymempool.integrations._torch import settings


cdef double fractions[MAX_DEVICES]


cdef int allocate(size_t size, const TorchStream* stream, void** ptr, char* error) noexcept nogil:
    return allocate_as(TENSOR, size, stream, ptr, error)


cdef int allocate_segment(size_t size, const TorchStream* stream, void** ptr, char* error) noexcept nogil:
    return allocate_as(SEGMENT, size, stream, ptr, error)


cdef inline int allocate_as(
    int kind, size_t size, const TorchStream* stream, void** ptr, char* error
) noexcept nogil:
    cdef Record record
    cdef int code = SUCCESS
    ptr[0] = NULL
    if size == 0:
        return SUCCESS
    record.requested = size
    record.ref = current_pool(OWNER_TORCH, stream.device)
    if record.ref == NULL:
        if not is_python_running():
            return explain(driver_status(), error)
        code = find_pool(stream.device, &record.ref, error)
        if code != SUCCESS:
            return code
    code = fill(<Backend>record.ref.pool, stream, &record, error)
    if code != SUCCESS:
        release_pool(record.ref)
        return code
    record.entry.key = record.allocation.ptr + kind
    if not keep_record(&record):
        free_record(&record)
        return explain(NO_RECORDS, error)
    ptr[0] = <void*>record.allocation.ptr
    return SUCCESS


cdef int find_pool(int device, PoolRef** ref, char* error) noexcept with gil:
    try:
        if not fractions[device] and settings.first_fraction < 1 and device not in settings.caps:
            note_fraction(settings.first_fraction, device)
        ref[0] = open_pool(OWNER_TORCH, device, settings.pool_for)
    except BaseException as failure:
        return report(failure, error)
    return SUCCESS


cdef inline int fill(Backend pool, const TorchStream* stream, Record* record, char* error) noexcept nogil:
    cdef Timeline* timeline = NULL
    cdef Status status = driver_status() or find_timeline(stream, &timeline)
    if status != OK:
        return explain(status, error)
    if load(&pool_refs_ending) and is_python_thread() and not is_in_a_capture(timeline):
        drain(pool, MAY_RUN_PYTHON)
    cdef int rights = MAY_WAIT | MAY_RECOVER | (MAY_RUN_PYTHON if pool._needs_python else 0)
    cdef size_t size = record.requested
    status = TOO_LARGE
    if not (size | size + ROUNDING) >> SIZE_BITS:
        size = round_up(size, ROUNDING)
        status = alloc(pool, size, ROUNDING, timeline, OWNER_TORCH, rights, &record.allocation)
    if status == OK and not record.allocation.retains_timeline:
        record.allocation.retains_timeline = True
        return SUCCESS
    cdef int code = SUCCESS
    if status != OK:
        code = describe(pool, status, size, timeline, error) if is_python_thread() else explain(status, error)
    release(timeline)
    return code


cdef int describe(
    Backend pool, Status status, size_t size, Timeline* timeline, char* error
) noexcept with gil:
    try:
        if status == WRONG_DEVICE:
            raise device_mismatch("stream", timeline.device, "tensor", pool._device)
        raise_failure(pool, status, size, timeline)
    except BaseException as failure:
        if isinstance(failure, MemoryError) and pool._device in settings.caps:
            cap = format_size(settings.caps[pool._device])
            failure.add_note(f"torch.cuda.set_per_process_memory_fraction allows {cap}.")
        return report(failure, error)


cdef double get_fraction(int device) noexcept nogil:
    return fractions[device] if load(&holding_of(device, OWNER_TORCH).bound) else 1


cdef int set_fraction(double fraction, int device, char* error) noexcept nogil:
    with gil:
        try:
            note_fraction(fraction, device)
            release_pool(open_pool(OWNER_TORCH, device, settings.pool_for))
        except BaseException as failure:
            return report(failure, error)
    return SUCCESS


def note_fraction(double fraction, int device):
    """Cap what PyTorch holds on a device and, where the pool is an arena, what that reserves."""
    cap = int(fraction * device_capacity(device))
    fractions[device] = fraction
    set_cap(device, cap + 1 if fraction < 1 else 0)
    if fraction < 1:
        settings.caps[device] = cap
    else:
        settings.caps.pop(device, None)
    forget_current(device)
