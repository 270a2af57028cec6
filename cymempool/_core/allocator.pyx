"""The public face of every allocator."""

cimport cython
from libc.stdint cimport uintptr_t

from cymempool._base.atomic cimport fetch_add, raise_to
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport OK, UNKNOWN_POINTER, Status
from cymempool._core.allocate cimport alloc_or_raise, check_stream, convert_size
from cymempool._core.backend cimport TRIM_RIGHTS, Allocation, count_allocation
from cymempool._core.buffer cimport Buffer, keep_stream, new_buffer
from cymempool._core.buffer_free_list cimport allocate_buffer
from cymempool._core.c_api cimport export_table, forget_cached_streams
from cymempool._core.deferred cimport drain, keep_alive
from cymempool._core.free cimport free_allocation
from cymempool._core.pointer_map cimport forget_raw, keep_raw, record_raw, take_out_raw
from cymempool._core.record_stream cimport drop_references, move_to
from cymempool._core.usage cimport OWNER_DIRECT, note_allocated, stats_of
from cymempool._driver.cuda cimport driver_status
from cymempool._driver.device cimport HOST
from cymempool._driver.loader cimport check
from cymempool._streams.stream cimport as_stream, default_stream, no_stream, stream_of_timeline
from cymempool._streams.timeline cimport immediate

from cymempool._base.errors import describe_device
from cymempool._base.sizes import as_integer, parse_size
from cymempool._core.usage import remember_peaks
from cymempool._driver.device import device_capacity


@cython.no_gc_clear
cdef class Allocator(Backend):
    """The base of every allocator. Its memory is released when its last holder goes.

    A `stream` is a `Stream`, an object with `__cuda_stream__` or `cuda_stream`, or `SYNC`. None is the
    legacy default stream (the host stream for host memory) when allocating, and the allocation's
    stream when freeing.
    """

    def __cinit__(self):
        self._raw_streams = {}
        self._default_stream = no_stream

    def __init__(self):
        raise TypeError("Allocator is a base class; use Arena, MemPool or CustomAllocator")

    cdef void _teardown(self) noexcept:
        forget_cached_streams(self)
        forget_raw(self)

    cdef int _check_unopened(self) except -1:
        """For a constructor to call first: a second run would change the allocator under its buffers."""
        if self._memory_type is not None:
            raise TypeError(f"this {type(self).__name__} is already initialised")
        return 0

    cdef int _open(self, int device, str memory_type) except -1:
        """For a constructor to call last, with an opened device: from now on allocations are accepted."""
        self._device = device
        self._memory_type = memory_type
        self._host_accessible = memory_type != "cuda"
        self._needs_driver = self._needs_driver or memory_type != "host"
        self._default_stream = default_stream(device)
        if device != HOST and memory_type == "cuda":
            self._capacity = device_capacity(device)
        self._closed = False
        return 0

    cdef Stream _stream_for(self, stream):
        return self._default_stream if stream is None else as_stream(stream, self._device)

    cdef int _hold_stream(self, ptr, Stream stream) except -1:
        if ptr and stream._owner is not None:
            self._raw_streams.setdefault(ptr, set()).add(stream)
        return 0

    @property
    def device(self):
        """The ordinal of the device that the memory is on, or HOST."""
        return self._device

    @property
    def memory_type(self):
        """One of "cuda", "cuda-managed", "cuda-pinned" and "host"."""
        return self._memory_type

    @property
    def wait_timeout(self):
        """The seconds that a request may wait for freed memory that queued work still uses (5 at first)."""
        return self._wait_timeout

    @wait_timeout.setter
    def wait_timeout(self, double seconds):
        if not seconds >= 0:
            raise ValueError(f"wait_timeout must be 0 seconds or more, not {seconds}")
        lock(self._lock)
        self._wait_timeout = seconds
        unlock(self._lock)

    def allocate(self, size, stream=None, *, alignment=256):
        """Return a `Buffer` of `size` bytes that is usable in the order of `stream`.

        `alignment` is a power of two up to 1 GiB.
        """
        if stream is None:
            return allocate_buffer(self, size, self._default_stream, alignment, OWNER_DIRECT)
        return allocate_buffer(self, size, as_stream(stream, self._device), alignment, OWNER_DIRECT)

    def allocate_raw(self, size, stream=None, *, alignment=256):
        """Like `allocate`, but return an address for `deallocate_raw` or `adopt`.

        It does not keep the allocator alive. If it is never freed, its memory stays valid for good.
        """
        cdef Allocation allocation
        cdef Stream ordered = self._stream_for(stream)
        alloc_or_raise(self, size, ordered, alignment, OWNER_DIRECT, &allocation)
        cdef Status status = keep_raw(self, &allocation)
        if status != OK:
            free_and_keep_alive(self, &allocation)
            check(status)
        ptr = allocation.ptr
        self._hold_stream(ptr, ordered)
        return ptr

    def record_stream_raw(self, ptr, stream):
        """`Buffer.record_stream` for an address from `allocate_raw`."""
        cdef Stream user = as_stream(stream, self._device)
        cdef uintptr_t address = as_address(ptr)
        cdef Status status = record_raw(self, address, user.timeline)
        if status == UNKNOWN_POINTER:
            raise unknown_pointer(self, address)
        check(status)
        self._hold_stream(address, user)

    def deallocate_raw(self, ptr, stream=None):
        """Free an address from `allocate_raw`, as `Buffer.close` does. 0 is ignored."""
        cdef uintptr_t address = as_address(ptr)
        cdef Allocation allocation
        cdef Stream target = None if stream is None else as_stream(stream, self._device)
        if address == 0:
            return
        if not claim_raw(self, address, -1, target, &allocation):
            raise unknown_pointer(self, address)
        streams = self._raw_streams.pop(address, None) if self._raw_streams else None
        free_and_keep_alive(self, &allocation)
        del streams  # only now, as the free may have needed their handles

    def adopt(self, ptr, size, stream=None):
        """Return a `Buffer` that frees `ptr` on `stream`.

        The address is from `allocate_raw`, with the same size, or straight from the driver call, C table
        or resource that the allocator wraps.
        """
        cdef uintptr_t address = as_address(ptr)
        cdef long long count = convert_size(self, size)
        cdef Stream target = None if stream is None else as_stream(stream, self._device)
        cdef Buffer buffer = new_buffer(self, self._stream_for(target))
        check_stream(self, buffer._stream)
        if (address == 0) != (count == 0):
            raise ValueError(f"cannot adopt {count} bytes at {address:#x}: address 0 goes with size 0")
        if address == 0:
            return buffer
        if claim_raw(self, address, count, target, &buffer._allocation):
            for foreign in self._raw_streams.pop(address, ()):
                keep_stream(buffer, foreign)
            if target is None and buffer._allocation.timeline == &immediate:
                buffer._stream = self._default_stream if self._device == HOST else no_stream
            elif target is None:
                buffer._stream = stream_of_timeline(buffer._allocation.timeline, None)
        else:
            adopt_unknown(self, address, count, buffer)
        return buffer

    def stats(self):
        """Return the allocator's `Stats`."""
        return stats_of(self)

    def reset_peaks(self):
        """Bring `peak_used` and `peak_reserved` down to the present figures."""
        remember_peaks(self)
        check(self._reset_peak_reserved())
        lock(self._lock)
        self._counters.peak_used = self._counters.used
        unlock(self._lock)

    def trim_to(self, bytes_to_keep=0):
        """Give back idle memory, keeping at least `bytes_to_keep` reserved.

        It does not wait: what queued work may still touch stays, so synchronize first to get everything.
        """
        cdef size_t keep = parse_size(bytes_to_keep, lambda: device_capacity(self._device))
        if self._needs_driver:
            check(driver_status())
        forget_cached_streams(self)
        drain(self, TRIM_RIGHTS)
        check(self._trim(keep))
        drain(self, TRIM_RIGHTS)  # an arena's upstream may have deferred what it was just given

    def close(self):
        """Refuse new allocations. Live buffers stay valid."""
        lock(self._lock)
        self._closed = True
        unlock(self._lock)

    def c_table(self):
        """Return a capsule that holds the `cymempool_allocator` of `cymempool.h` and keeps this alive."""
        return export_table(self)

    def __repr__(self):
        return f"<{type(self).__name__} of {self.memory_type} memory on {describe_device(self._device)}>"


cdef uintptr_t as_address(ptr) except? 1:
    ptr = ptr if type(ptr) is int else as_integer(ptr, "a pointer")
    try:
        return ptr
    except OverflowError:
        raise ValueError(f"{ptr} is not an address") from None


cdef object unknown_pointer(Allocator allocator, uintptr_t address):
    return ValueError(
        f"{address:#x} is not a live raw allocation of this {type(allocator).__name__}: "
        "it came from elsewhere, belongs to a Buffer, or has already been freed"
    )


cdef int free_and_keep_alive(Allocator allocator, Allocation* allocation) except -1:
    return keep_alive(allocator) if free_allocation(allocator, allocation, True) else 0


cdef bint claim_raw(
    Allocator allocator, uintptr_t address, long long size, Stream target, Allocation* claimed
) except -1:
    """Move a raw allocation into `claimed` and onto `target`, if given. An error leaves it raw."""
    cdef Allocation allocation
    if target is not None:
        check_stream(allocator, target)
    if not take_out_raw(allocator, address, &allocation):
        return False
    try:
        if size >= 0 and <size_t>size != allocation.size:
            raise ValueError(f"{address:#x} was allocated with {allocation.size} bytes, not {size}")
        if target is not None:
            check(move_to(&allocation, target.timeline, True))
    except BaseException:
        keep_raw(allocator, &allocation)
        raise
    claimed[0] = allocation
    return True


cdef int adopt_unknown(Allocator allocator, uintptr_t address, size_t size, Buffer buffer) except -1:
    cdef Allocation* allocation = &buffer._allocation
    allocation.timeline = no_stream.timeline
    check(move_to(allocation, buffer._stream.timeline, True))
    try:
        if not allocator._adopt(address, size):
            raise unknown_pointer(allocator, address)
    except BaseException:
        drop_references(allocation)
        raise
    allocation.ptr = allocation.cookie = address
    allocation.size = size
    raise_to(&allocator._peak_held, fetch_add(&allocator._held, size) + size)
    lock(allocator._lock)
    count_allocation(&allocator._counters, size)
    unlock(allocator._lock)
    note_allocated(allocator, allocation, size, OWNER_DIRECT)
    return 0
