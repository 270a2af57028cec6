"""Other libraries' allocations: counted under their names, and freed in the way that each can be."""

cimport cython
from libc.stdint cimport uint64_t

from cymempool._base.atomic cimport exchange, fetch_add, load, replace, store
from cymempool._core.backend cimport MAY_WAIT, TRIM_RIGHTS
from cymempool._core.buffer cimport Buffer
from cymempool._core.buffer_free_list cimport allocate_buffer
from cymempool._core.deferred cimport DeferredOp, Drain, defer, drain
from cymempool._core.record_stream cimport move_to
from cymempool._core.usage cimport OWNER_NUMBA
from cymempool._driver.cuda cimport CUstream, driver_status
from cymempool._driver.device cimport HOST, MAX_DEVICES, check_device
from cymempool._driver.loader cimport check
from cymempool._execution.registry cimport registry
from cymempool._streams.capture cimport is_in_a_capture
from cymempool._streams.lookup cimport timeline_of_handle
from cymempool._streams.progress cimport Wait, has_passed, new_wait, wait_until_passed
from cymempool._streams.stream cimport Stream, no_stream, stream_of_timeline
from cymempool._streams.timeline cimport (
    Timeline,
    current_epoch,
    device_timeline,
    legacy_timeline,
    passed_epoch,
    release,
)
from cymempool.integrations._daemons cimport note_thread, stop_if_exiting

from cymempool._base.errors import device_mismatch
from cymempool._core.usage import OWNERS as _OWNERS
from cymempool.integrations import _pools

devices_in_use = set()

# The same objects, with no look-up by name on the path of every array.
cdef set used = devices_in_use
cdef dict peers = _pools.peers


cdef Allocator pool_of(int device):
    """`_pools.pool_for`, faster. It also opens the pools of the devices in use to one another."""
    cdef Allocator pool = registry.registered(device) if device in used else None
    if pool is None or peers:
        pool = _pools.pool_for(device)
        if device not in used:
            _pools.link(used | {device})
            used.add(device)
            _pools.link(used.copy())  # Another thread may have added one meanwhile.
    return pool


# Numba frees with no stream, and its own frees wait for the whole device. That wait holds up other threads,
# so like Numba we gather the frees, and wait once for a batch.

cdef enum:
    BATCH_BYTES = 64 << 20
    BATCH_FREES = 256

cdef double BATCH_WAIT_SECONDS = 0.1  # After so long the wait goes on in the background.

# The uint64_t fields are atomic.
cdef struct Batch:
    DeferredOp op
    uint64_t size
    uint64_t count
    uint64_t last_free     # an epoch
    uint64_t legacy_epoch  # at which it became large, or 0
    uint64_t postponed

cdef Batch batches[MAX_DEVICES]


@cython.final
@cython.no_gc
cdef class NumbaBlock:
    """A block that is usable at once on any stream. Once dropped, it is held until all have finished."""

    cdef Buffer _buffer

    def __cinit__(self, int device, size):
        self._buffer = allocate_buffer(pool_of(device), size, no_stream, 256, OWNER_NUMBA)
        self._buffer._allocation.timeline = device_timeline(device)

    def __dealloc__(self):
        if self._buffer is None:
            return
        cdef int device = self._buffer._allocator._device
        cdef size_t size = self._buffer._allocation.size
        self._buffer = None
        add_to_batch(device, size)

    @property
    def ptr(self):
        """The address."""
        return self._buffer._allocation.ptr


cdef void add_to_batch(int device, size_t size) noexcept nogil:
    cdef Batch* batch = &batches[device]
    if exchange(&batch.last_free, current_epoch()) <= passed_epoch(device_timeline(device)):
        store(&batch.size, 0)
        store(&batch.count, 0)
    cdef bint is_large = fetch_add(&batch.size, size) + size >= BATCH_BYTES
    is_large |= fetch_add(&batch.count, 1) + 1 >= BATCH_FREES
    if is_large and replace(&batch.legacy_epoch, 0, current_epoch()):
        batch.op = DeferredOp(NULL, NULL, device, 0, wait_for_batch)
        defer(&batch.op)


cdef bint wait_for_batch(DeferredOp* op, Drain* context) noexcept nogil:
    """The wait for the device begins only once the streams that can be polled have caught up."""
    cdef Batch* batch = <Batch*>op
    cdef Timeline* legacy = legacy_timeline(op.device)
    if load(&batch.postponed) or not context.rights & MAY_WAIT:
        return False
    if not has_passed(legacy, load(&batch.legacy_epoch), context.poll) and not is_in_a_capture(legacy):
        return False
    wait_for_numba_frees(op.device, BATCH_WAIT_SECONDS)
    store(&batch.legacy_epoch, 0)
    return True


cdef void wait_for_numba_frees(int device, double seconds) noexcept nogil:
    cdef Wait wait = new_wait(seconds)
    wait_until_passed(device_timeline(device), load(&batches[device].last_free), &wait)


def release_numba_blocks(device):
    """Wait for the device, if that is needed to free the blocks that Numba has dropped."""
    cdef int ordinal = check_device(device)
    cdef Allocator pool = registry.registered(ordinal) or registry.fallback(HOST)
    wait_for_numba_frees(ordinal, pool._wait_timeout)
    drain(pool, TRIM_RIGHTS)


def postpone_numba_blocks(device, int change):
    """While the changes add up to more than 0, dropped blocks stay held unless memory is short."""
    fetch_add(&batches[check_device(device)].postponed, change)


@cython.final
cdef class PointerMap:
    """One device's blocks, for a library that names a stream at each call and frees by address.

    Such a library orders the free after every use, and may have destroyed the allocation's stream by then.
    """

    cdef int _owner
    cdef int _device
    cdef dict _buffers

    def __cinit__(self, library, int device):
        self._owner = _OWNERS.index(library)
        self._device = device
        self._buffers = {}

    def allocate(self, size, stream):
        """Return the address of a block that is usable in the order of `stream`."""
        note_thread()
        cdef Allocator pool = pool_of(self._device)
        cdef Buffer buffer = allocate_buffer(pool, size, self.borrow(stream), 256, self._owner)
        ptr = buffer._allocation.ptr
        if ptr:
            self._buffers[ptr] = buffer
        return ptr

    def deallocate(self, ptr, size, stream):
        """Free a block in the order of `stream`. Our own record has its pool and its size."""
        stop_if_exiting()
        if not ptr or driver_status():
            return
        cdef Stream target = self.borrow(stream)
        cdef Buffer buffer = self._buffers.pop(ptr, None)
        if buffer is None:
            raise ValueError(f"{ptr:#x} did not come from this memory resource, or has already been freed")
        try:
            if target.timeline != buffer._allocation.timeline:
                check(move_to(&buffer._allocation, target.timeline, False))
        except BaseException:
            self._buffers[ptr] = buffer
            raise

    cdef Stream borrow(self, stream):
        cdef Timeline* timeline = NULL
        check(timeline_of_handle(<CUstream><size_t>stream.__cuda_stream__()[1], self._device, &timeline))
        try:
            if timeline.device != self._device:
                raise device_mismatch("stream", timeline.device, "memory resource", self._device)
            return stream_of_timeline(timeline, None)
        finally:
            release(timeline)
