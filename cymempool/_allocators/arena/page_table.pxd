# An arena's reserved addresses, and which page is mapped at which of them.

from libc.stdint cimport uint64_t, uintptr_t

from cymempool._allocators.arena.backing cimport Backing, Page
from cymempool._allocators.arena.host_pages cimport HostPages
from cymempool._base.lock cimport Lock
from cymempool._base.status cimport Status
from cymempool._base.table cimport Entry, Table
from cymempool._core.backend cimport Request
from cymempool._driver.device cimport Scope


cdef struct Range:
    Range* next
    uintptr_t base
    size_t size
    void* region  # whose heap has these addresses

cdef struct Mapping:
    Entry entry  # its key is the address
    Page* page
    Mapping* next  # of the same page
    void* span     # NULL at the page's home, which is its address in the heap
    bint is_detached
    uint64_t handle  # of the memory that is mapped here, which a move that fails may leave another page's

cdef struct PageTable:
    Backing backing
    # It is held over every change of the driver's mappings, so that `accessors` is true of them all, and
    # while a span is made, cut or dropped. No free takes it. It comes before the arena's lock.
    Lock driver_lock
    bint has_mapped  # whether a page has ever worked
    Lock* lock       # the arena's, which protects the rest
    Table mappings
    Range* ranges
    HostPages host

# What `begin_change` did on this thread.
cdef struct Change:
    Scope scope
    void* dropped_gil


cdef Status reserve_range(PageTable* pages, size_t wanted, size_t least, Range** made) noexcept nogil
cdef void release_range(PageTable* pages, Range* emptied) noexcept nogil
cdef size_t first_range_size() noexcept nogil
cdef Status begin_change(PageTable* pages, Change* change) noexcept nogil
cdef Status end_change(PageTable* pages, Change* change, Status status) noexcept nogil
cdef Status map_pages(
    PageTable* pages, Request* request, uintptr_t* address, size_t size, size_t page_size
) noexcept nogil
cdef Status map_host_pages(PageTable* pages, uintptr_t address, size_t size) noexcept nogil
cdef Status set_access(PageTable* pages, int device, bint allowed) noexcept nogil
cdef void destroy_page_table(PageTable* pages) noexcept nogil

# These are called inside `begin_change`.
cdef Status add_mapping(PageTable* pages, Page* page, uintptr_t address, void* span) noexcept nogil
cdef Status remove_mapping(PageTable* pages, uintptr_t address) noexcept nogil

# These are called under the arena's lock.
cdef Mapping* mapping_at(PageTable* pages, uintptr_t address) noexcept nogil
cdef Page* page_at(PageTable* pages, uintptr_t address) noexcept nogil
cdef uintptr_t page_start(PageTable* pages, uintptr_t address) noexcept nogil
