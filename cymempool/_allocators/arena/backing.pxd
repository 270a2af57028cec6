# Where an arena's pages come from: the driver, the kernel or another allocator.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._base.status cimport Status
from cymempool._core.backend cimport Backend, Request
from cymempool._driver cimport cuda


cdef enum:
    ATTEMPTS = 3  # of a driver call that undoes or completes something

cdef enum Location:
    ON_DEVICE
    ON_HOST
    ABSENT  # Its contents were dropped in a sleep.

cdef enum PageState:
    RESIDENT
    IN_TRANSIT  # It is being mapped, moved or unmapped, outside the arena's lock.

# A piece of memory that is made and destroyed as one. Its size is a whole number of granules.
cdef struct Page:
    size_t size
    uint64_t handle  # the driver's, or the upstream's `Allocation` for a slab
    Location location
    PageState state
    void* mappings   # the first of the list of its addresses
    int pins         # While it has any, it is not given back, even if it is idle.
    bint is_asleep
    bint has_overflowed  # It has never been on the device, so a wake need not find room for it there.
    bint is_detached  # It keeps its addresses, but is not mapped at all of them.
    double used_at    # With `release_after`: the time of the last free on it,
    uint64_t used_in  # and the epoch.
    Page* next       # among spare host pages

# The calls are made outside the arena's lock.
cdef struct Backing:
    Status (*reserve)(Backing*, size_t size, uintptr_t* base) noexcept nogil
    void (*unreserve)(Backing*, uintptr_t base, size_t size) noexcept nogil
    Status (*create)(Backing*, Page*, Request*, uintptr_t* address) noexcept nogil
    Status (*map)(Backing*, Page*, uintptr_t address) noexcept nogil
    Status (*grant)(Backing*, uintptr_t address, size_t size) noexcept nogil  # makes mapped pages usable
    Status (*unmap)(Backing*, Page*, uintptr_t address) noexcept nogil
    void (*destroy)(Backing*, Page*) noexcept nogil
    void (*abandon)(Backing*, Page*) noexcept nogil  # drops our side of a page that stays mapped for good

    int device
    Location location
    bint from_driver
    void* upstream       # an Allocator, retained, or NULL. Its slabs bring their own addresses.
    cuda.CUmemAllocationProp properties
    uint64_t accessors   # a bit for each device that can reach the driver's pages


cdef int open_backing(Backing* backing, int device, bint pinned, Backend upstream) except -1
cdef void discard_granules(uintptr_t address, size_t size) noexcept nogil
cdef Page* new_page(size_t size, Location location) noexcept nogil
cdef cuda.CUmemAllocationProp on_nearest_host_node(int device) except *
