from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.backing cimport Page
from cymempool._allocators.arena.page_table cimport Mapping
from cymempool._allocators.arena.placement cimport Plan
from cymempool._allocators.arena.state cimport Region, Span, State
from cymempool._base.status cimport Status
from cymempool._core.backend cimport Counters
from cymempool._streams.timeline cimport Timeline


# These are called under the lock.
cdef bint is_too_loose(State* state, Counters usage, size_t most_live, size_t growth) noexcept nogil
cdef size_t lacking_for_span(Region* region, Plan* plan) noexcept nogil
cdef bint pin_span(Mapping* mapping) noexcept nogil
cdef void unpin_span(Mapping* mapping) noexcept nogil
cdef bint is_held_by_a_span(Page* page) noexcept nogil

# These are called outside it.
cdef Status make_span(
    Region* region, Timeline* timeline, size_t size, size_t alignment, uintptr_t top
) noexcept nogil
cdef void vacate_pieces(Span* span) noexcept nogil
cdef Status free_span(Span* span, Timeline* timeline) noexcept nogil
cdef Status cut_spans_at(State* state, uintptr_t home) noexcept nogil
cdef Status drop_unused_spans(Region* region) noexcept nogil
cdef void forget_spans(Region* region) noexcept nogil
