# Who uses what: the bytes that each library holds on each device, and the observer that a trace installs.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._base.atomic cimport fetch_add, load, load_pointer, raise_to, store_pointer
from cymempool._core.backend cimport Allocation, Backend
from cymempool._driver.device cimport HOST, MAX_DEVICES
from cymempool._streams.timeline cimport Timeline


# Who asked for an allocation: an index into OWNERS.
cdef enum:
    OWNER_DIRECT = 0
    OWNER_COMPILED = 1
    OWNER_SLAB = 2  # an arena, of its upstream; not reported, as the blocks in the slab are
    OWNER_TORCH = 3
    OWNER_CUPY = 4
    OWNER_NUMBA = 5
    OWNER_CUDA_CORE = 6
    OWNER_RMM = 7
    FIRST_LIBRARY = OWNER_TORCH
    OWNER_COUNT = 8

# One library's memory on one device, over all allocators. Every field is atomic.
cdef struct Holding:
    uint64_t used  # the bytes asked for
    uint64_t peak_used
    uint64_t bound  # one more than the library's own limit, or 0 if it has none
    uint64_t shortages  # the requests that were refused at first

cdef enum Action:
    ALLOCATED  # after the allocation
    FREEING    # before the memory can be had again
    FAILED     # out of memory; `ptr` is 0
    MOVED      # after a sleep or a wake; only the allocator is given

# Called with no lock held, on any thread, with or without the GIL. A call that has begun
# may still be running after the observer is replaced.
ctypedef void (*Observer)(
    Action action, Backend allocator, uintptr_t ptr, size_t size, uintptr_t stream, int owner
) noexcept nogil

cdef void* observer
cdef Holding[MAX_DEVICES + 1][OWNER_COUNT] holdings_table

cdef object stats_of(Backend backend)


cdef inline Holding* holding_of(int device, int owner) noexcept nogil:
    return &holdings_table[device - HOST][owner]


cdef inline bint is_within_owner_limit(int device, int owner, size_t size) noexcept nogil:
    cdef uint64_t bound = load(&holding_of(device, owner).bound) if owner >= FIRST_LIBRARY else 0
    return not bound or load(&holding_of(device, owner).used) + size < bound


cdef inline void set_observer(Observer callback) noexcept nogil:
    store_pointer(&observer, <void*>callback)


cdef inline bint is_observed() noexcept nogil:
    return load_pointer(&observer) != NULL


cdef inline void observe(
    Action action, Backend backend, uintptr_t ptr, size_t size, Timeline* timeline, int owner
) noexcept nogil:
    cdef Observer callback = <Observer>load_pointer(&observer)
    if callback != NULL and owner != OWNER_SLAB:
        callback(action, backend, ptr, size, <uintptr_t>timeline.handle, owner)


cdef inline void note_moved(Backend backend) noexcept nogil:
    cdef Observer callback = <Observer>load_pointer(&observer)
    if callback != NULL:
        callback(MOVED, backend, 0, 0, 0, OWNER_DIRECT)


cdef inline void note_allocated(
    Backend backend, Allocation* allocation, size_t size, int owner
) noexcept nogil:
    """The size and owner are not read from the record: bit fields that were just written stall a read."""
    cdef Holding* holding
    if owner >= FIRST_LIBRARY:
        holding = holding_of(backend._device, owner)
        raise_to(&holding.peak_used, fetch_add(&holding.used, size) + size)
    observe(ALLOCATED, backend, allocation.ptr, size, allocation.timeline, owner)


cdef inline void note_freeing(Backend backend, Allocation* allocation) noexcept nogil:
    observe(FREEING, backend, allocation.ptr, allocation.size, allocation.timeline, allocation.owner)
    if allocation.owner >= FIRST_LIBRARY:
        fetch_add(&holding_of(backend._device, allocation.owner).used, -<long>allocation.size)
