"""Spans: free pages from several places in a heap, mapped again side by side for a request that fits no hole.

The pages keep their homes. While a block lies in a span, the bytes under it are live blocks of the heap, its
pieces, which are freed like any others. So streams, graphs and tiers need know nothing of spans. Nothing is
unmapped to make one, so nothing waits, and it is kept for the next such request.

A block always begins at its span's start. Hence an idle page proves that no work uses the span from that page
on, and the first byte puts all of a span's uses in order.

Ordinary host memory cannot be at two addresses without being shared with forked children. There a span has
memory of its own, and whichever side is not in use is given to the kernel.
"""

from libc.stdint cimport SIZE_MAX, uint64_t
from libc.stdlib cimport calloc, free, qsort

from cymempool._allocators.arena.backing cimport discard_granules
from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.heap cimport SMALL_BELOW
from cymempool._allocators.arena.page_table cimport (
    Change,
    PageTable,
    add_mapping,
    begin_change,
    end_change,
    page_at,
    page_start,
    release_range,
    remove_mapping,
    reserve_range,
)
from cymempool._allocators.arena.span_fit cimport part_used
from cymempool._allocators.arena.span_layout cimport Layout, Run, lay_out, next_page_edge
from cymempool._allocators.arena.state cimport MOVING, Piece, SpanCounts, is_ordinary_host_memory
from cymempool._allocators.arena.stream_lists cimport blocks_of
from cymempool._allocators.arena.tiers cimport put_back
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport NO_RECORDS, OK, SHARED
from cymempool._streams.progress cimport EAGER, has_passed, new_poll
from cymempool._streams.timeline cimport MANUAL, current_epoch, immediate, passed_epoch, release, retain


# The arena grows, and makes no span, while it is within this much of the most bytes that have been live.
cdef double SLACK = 0.02

# Where sizes never repeat, spans would be made for ever. So a burst of them buys more slack for a while.
cdef double BURST = 64
cdef double SLACK_PER_SPAN = 0.0005
cdef double FADING_PER_ALLOCATION = 0.001

# Past any of these the least recently used spans are dropped, and past twice as much none is made.
cdef size_t USUAL_SPANS = 128
cdef size_t USUAL_MAPPINGS = 65536
cdef size_t USUAL_ADDRESSES_PER_BYTE = 16  # that is reserved

cdef size_t LEAST_FRACTION = 4  # A span is kept from requests under this fraction of the one it was made for.


cdef bint is_too_loose(State* state, Counters usage, size_t most_live, size_t growth) noexcept nogil:
    """Whether a span is to be preferred to growth that there is room for."""
    cdef SpanCounts* counts = &state.span_counts
    if usage.total_count > counts.recent_at:
        counts.recent = max(counts.recent - (usage.total_count - counts.recent_at) * FADING_PER_ALLOCATION, 0)
        counts.recent_at = usage.total_count
    cdef double slack = SLACK + max(counts.recent - BURST, 0) * SLACK_PER_SPAN
    return state.reserved + growth > most_live * (1 + slack)


cdef void forget_burst(State* state) noexcept nogil:
    """Spans that go with their pages are made again even where sizes repeat, so they must buy no slack."""
    lock(&state.lock)
    state.span_counts.recent = 0
    unlock(&state.lock)


cdef size_t lacking_for_span(Region* region, Plan* plan) noexcept nogil:
    """How many new bytes a span would need besides the pages that are free."""
    cdef Layout layout
    return lay_out(region, plan.own, plan.size, plan.alignment, &layout)


cdef inline bint has_too_many(State* state, size_t times_usual) noexcept nogil:
    cdef SpanCounts* counts = &state.span_counts
    return (
        counts.spans >= times_usual * USUAL_SPANS
        or counts.mappings >= times_usual * USUAL_MAPPINGS
        or counts.addresses > times_usual * USUAL_ADDRESSES_PER_BYTE * state.reserved
    )


# Making.

cdef Status make_span(
    Region* region, Timeline* timeline, size_t size, size_t alignment, uintptr_t top
) noexcept nogil:
    """Add a span of what is free for a timeline, unless that has become too little or there are too many."""
    cdef State* state = region.state
    cdef Change change
    cdef Layout layout
    poll_least_recent(state)
    cdef Status status = begin_change(&state.pages, &change)
    if status != OK:
        return status
    status = drop_least_recent(state)
    lock(&state.lock)
    cdef bint is_possible = status == OK and not state.detours & MOVING and not has_too_many(state, 2)
    is_possible = is_possible and not lay_out(region, blocks_of(region, timeline), size, alignment, &layout)
    unlock(&state.lock)
    if is_possible:
        status = map_span(region, &layout, max(size // LEAST_FRACTION, <size_t>SMALL_BELOW), top)
    return end_change(&state.pages, &change, status)


cdef int highest_first(const void* first, const void* second) noexcept nogil:
    return -1 if (<const Piece*>first).address > (<const Piece*>second).address else 1


cdef Status map_span(Region* region, Layout* layout, size_t least, uintptr_t top) noexcept nogil:
    """Inside `begin_change`, which keeps the pages from being destroyed."""
    cdef State* state = region.state
    cdef PageTable* pages = &state.pages
    cdef Span* span = <Span*>calloc(1, sizeof(Span) + layout.count * sizeof(Piece))
    if span == NULL:
        return NO_RECORDS
    span.region, span.least, span.top, span.least_needed = region, least, top, SIZE_MAX
    span.pieces, span.piece_count = <Piece*>(span + 1), layout.count
    span.block.before = &span.block  # See `is_span`.
    cdef size_t size = 0
    cdef Run* run
    cdef int index
    for index in range(layout.count):
        run = &layout.runs[index]
        span.pieces[index] = Piece(run.start, run.end - run.start, size, NULL)
        size += run.end - run.start
    qsort(span.pieces, span.piece_count, sizeof(Piece), highest_first)

    lock(&state.lock)
    cdef size_t lead = layout.runs[0].start - page_start(pages, layout.runs[0].start)
    cdef uintptr_t end = layout.runs[layout.count - 1].end
    cdef size_t whole = lead + size + next_page_edge(pages, end) - end
    unlock(&state.lock)
    cdef Status status = reserve_range(pages, whole, whole, &span.range)
    if status != OK:
        free(span)
        return status
    span.mapped_to, span.block.address = span.range.base, span.range.base + lead
    link_span(span)
    for index in range(layout.count):
        run = &layout.runs[index]
        status = status or map_run(span, run.start - (lead if index == 0 else 0), run.end)
    status = status or pages.backing.grant(&pages.backing, span.range.base, span.range.size)
    if status != OK:
        cut_span(span, span.range.base)
        return status
    lock(&state.lock)
    span.size = size
    unlock(&state.lock)
    return OK


cdef Status map_run(Span* span, uintptr_t home, uintptr_t end) noexcept nogil:
    cdef State* state = span.region.state
    cdef Page* page
    cdef Status status = OK
    while home < end and status == OK:
        lock(&state.lock)
        page = page_at(&state.pages, home)
        unlock(&state.lock)
        status = add_mapping(&state.pages, page, span.mapped_to, span)
        if status == OK:
            lock(&state.lock)
            span.mapped_to += page.size
            state.span_counts.mappings += 1
            unlock(&state.lock)
        home += page.size
    return status


cdef void link_span(Span* span) noexcept nogil:
    cdef Region* region = span.region
    cdef SpanCounts* counts = &region.state.span_counts
    cdef Span** link = &region.spans
    lock(&region.state.lock)
    while link[0] != NULL:
        link = &link[0].next
    link[0] = span
    span.range.region, span.last_use = region, counts.uses
    counts.spans += 1
    counts.recent += 1
    counts.addresses += span.range.size
    unlock(&region.state.lock)


# Using.

cdef void vacate_pieces(Span* span) noexcept nogil:
    """After `take_span`."""
    cdef int index
    for index in range(span.piece_count if is_ordinary_host_memory(span.region.state) else 0):
        discard_granules(span.pieces[index].address, part_used(&span.pieces[index], span.block.size))


cdef Status free_span(Span* span, Timeline* timeline) noexcept nogil:
    """On the host it fails until the stream has finished, which defers the free. If malloc fails it leaks."""
    cdef State* state = span.region.state
    if is_ordinary_host_memory(state) and timeline.gate == timeline:
        if timeline != &immediate:
            return SHARED
        discard_granules(span.range.base, span.range.size)
    cdef int index
    lock(&state.lock)
    for index in range(span.piece_count):
        if span.pieces[index].offset < span.block.size:
            put_back(span.region, span.pieces[index].block, timeline)
    blocks_of(span.region, timeline)  # A small piece must not stay on the quick lists.
    cdef Timeline* earlier = span.gate
    span.is_live, span.gate, span.epoch = False, retain(timeline.gate), current_epoch()
    unlock(&state.lock)
    if earlier != NULL:
        release(earlier)
    return OK


cdef bint pin_span(Mapping* mapping) noexcept nogil:
    """Another process knows a page by this address, so no other page may get it. False if too late."""
    cdef Span* span = <Span*>mapping.span
    if span == NULL:
        return True
    if not span.size or mapping.entry.key >= span.block.address + span.size:
        return False
    span.pinned_to = max(span.pinned_to, mapping.entry.key + mapping.page.size)
    span.pins += 1
    return True


cdef void unpin_span(Mapping* mapping) noexcept nogil:
    cdef Span* span = <Span*>mapping.span
    if span != NULL:
        span.pins -= 1
        span.pinned_to = span.pinned_to if span.pins else 0


cdef bint is_held_by_a_span(Page* page) noexcept nogil:
    """Whether giving a page back would cut off a pinned part of a span."""
    cdef Mapping* mapping = <Mapping*>page.mappings
    while mapping.span != NULL and mapping.entry.key >= (<Span*>mapping.span).pinned_to:
        mapping = mapping.next
    return mapping.span != NULL


# Dropping.

cdef Status cut_span(Span* span, uintptr_t address) noexcept nogil:
    """Inside `begin_change`: unmap a span from the start of one of its pages on. An empty one is freed."""
    cdef State* state = span.region.state
    cdef uintptr_t last
    lock(&state.lock)
    cdef Status status = SHARED if address < span.pinned_to else OK
    if status == OK:
        span.size = min(span.size, address - min(address, span.block.address))
    while span.mapped_to > address and status == OK:
        last = page_start(&state.pages, span.mapped_to - 1)
        unlock(&state.lock)
        status = remove_mapping(&state.pages, last)
        lock(&state.lock)
        if status == OK:
            span.mapped_to = last
            state.span_counts.mappings -= 1
    cdef bint is_empty = span.mapped_to == span.range.base
    if is_empty:
        unlink_span(span)
    unlock(&state.lock)
    if is_empty:
        release_range(&state.pages, span.range)
        free_record(span)
    return status


cdef void unlink_span(Span* span) noexcept nogil:
    cdef Region* region = span.region
    cdef Span** link = &region.spans
    region.least_span = SIZE_MAX
    while link[0] != NULL:
        if link[0] == span:
            link[0] = span.next
        else:
            region.least_span = min(region.least_span, link[0].least_needed)
            link = &link[0].next
    region.state.span_counts.spans -= 1
    region.state.span_counts.addresses -= span.range.size


cdef void free_record(Span* span) noexcept nogil:
    if span.gate != NULL:
        release(span.gate)
    free(span)


cdef Status cut_spans_at(State* state, uintptr_t home) noexcept nogil:
    """Inside `begin_change`: take an idle page out of every span. Its home is the last in its list."""
    lock(&state.lock)
    cdef Page* page = page_at(&state.pages, home)
    unlock(&state.lock)
    cdef Status status = OK
    while status == OK and (<Mapping*>page.mappings).span != NULL:
        forget_burst(state)
        status = cut_span(<Span*>(<Mapping*>page.mappings).span, (<Mapping*>page.mappings).entry.key)
    return status


cdef inline bint has_finished(Span* span) noexcept nogil:
    return span.gate == NULL or passed_epoch(span.gate) >= span.epoch


cdef Span* least_recent(State* state, Region* only, bint must_have_finished) noexcept nogil:
    """Among the spans that have no block, pin or graph, in one region or, given NULL, in all."""
    cdef Span* found = NULL
    cdef Span* span
    cdef Region* region = &state.region
    while region != NULL:
        span = region.spans if only == NULL or only == region else NULL
        while span != NULL:
            if not span.is_live and not span.pins and (found == NULL or span.last_use < found.last_use):
                if has_finished(span) or not (must_have_finished or span.gate.flags & MANUAL):
                    found = span
            span = span.next
        region = region.next
    return found


cdef void poll_least_recent(State* state) noexcept nogil:
    """A stream that is alone in the arena is otherwise never asked how far it has come."""
    lock(&state.lock)
    cdef Span* span = least_recent(state, NULL, False) if has_too_many(state, 1) else NULL
    cdef Timeline* gate = retain(span.gate) if span != NULL and not has_finished(span) else NULL
    cdef uint64_t epoch = span.epoch if gate != NULL else 0
    unlock(&state.lock)
    if gate != NULL:
        has_passed(gate, epoch, new_poll(EAGER))
        release(gate)


cdef Status drop_spans(State* state, Region* only, size_t times_usual) noexcept nogil:
    """Inside `begin_change`: drop those that no work uses, for as long as there are too many."""
    cdef Status status = OK
    cdef Span* span
    while status == OK:
        lock(&state.lock)
        span = least_recent(state, only, True) if has_too_many(state, times_usual) else NULL
        if span != NULL:
            span.size = 0
        unlock(&state.lock)
        if span == NULL:
            break
        status = cut_span(span, span.range.base)
    return status


cdef inline Status drop_least_recent(State* state) noexcept nogil:
    return drop_spans(state, NULL, 1) if may_unmap_unasked(state) else OK


cdef Status drop_unused_spans(Region* region) noexcept nogil:
    cdef PageTable* pages = &region.state.pages
    cdef Change change
    forget_burst(region.state)
    return begin_change(pages, &change) or end_change(pages, &change, drop_spans(region.state, region, 0))


cdef void forget_spans(Region* region) noexcept nogil:
    """When the arena goes. Those that are left lie on pages under leaked raw allocations."""
    cdef Span* span
    while region.spans != NULL:
        span, region.spans = region.spans, region.spans.next
        free_record(span)
