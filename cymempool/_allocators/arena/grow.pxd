from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.heap cimport Block
from cymempool._allocators.arena.placement cimport Plan
from cymempool._allocators.arena.state cimport Region, State
from cymempool._base.status cimport Status
from cymempool._core.backend cimport Counters, Request
from cymempool._streams.timeline cimport Timeline


cdef enum Effort:
    GROW   # A lone stream is not asked about its list, and the search is quick.
    MOVE   # Every stream is asked. Idle pages outside the chosen place are unmapped to make room.
    CLEAR  # Idle pages inside the chosen place are unmapped too: a different place may then fit.

cdef struct Job:
    State* state
    Region* region
    Request* request
    Counters usage   # Some of the live bytes may be off the device.
    Timeline* spared
    Plan plan
    Effort effort
    Block* fresh     # memory that has just been added
    uintptr_t top    # where the heap's pages ended before any were added for a span, or 0
    size_t most_live  # with this request
    bint has_grown
    bint is_done_with_spans
    bint has_spun
    bint knows_ceiling
    bint is_hopeless  # It would not fit under the ceiling even if every other page were given back.
    size_t ceiling   # of reserved bytes, as far as the device or the upstream is concerned


cdef Status arena_alloc_slow(Region* region, Request* request, Counters usage, Block** block) noexcept nogil

# For overflow. The last two start and end under the lock.
cdef Job new_job(Region* region, Request* request, Counters usage) noexcept nogil
cdef Status learn_ceiling(Job* job) noexcept nogil
cdef Status add_pages(Job* job, size_t most) noexcept nogil
