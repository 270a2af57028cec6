# Which free pages go into a new span. All of this is under the lock.
#
# Pieces meet at the edges of pages, but the span may begin and end inside a page that also has live bytes. It
# does so where that gains the most. The small zone is left out: it is not laid out alike from round to round.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport qsort

from cymempool._allocators.arena.heap cimport (
    GRANULE,
    LARGE,
    Block,
    FreeSet,
    Walk,
    end_of,
    walk_after,
    walk_from,
)
from cymempool._allocators.arena.page_table cimport PageTable, page_at, page_start
from cymempool._allocators.arena.span_fit cimport is_free_for
from cymempool._allocators.arena.state cimport Region
from cymempool._base.bits cimport round_up


cdef enum:
    MOST_RUNS = 128

# Free addresses, of which those from `whole_from` to `whole_to` are whole pages.
cdef struct Run:
    uintptr_t start, whole_from, whole_to, end

cdef struct Layout:
    int count
    Run runs[MOST_RUNS]


cdef inline uintptr_t next_page_edge(PageTable* pages, uintptr_t address) noexcept nogil:
    """The end of the page that holds the byte before an address."""
    cdef uintptr_t start = page_start(pages, address - 1)
    return start + page_at(pages, start).size


cdef inline bint is_in_a_run(Layout* layout, uintptr_t address) noexcept nogil:
    cdef int index
    for index in range(layout.count):
        if layout.runs[index].start <= address < layout.runs[index].end:
            return True
    return False


cdef inline void replace_smallest(Layout* layout, Run run) noexcept nogil:
    cdef Run* smallest = layout.runs
    cdef size_t least = smallest.end - smallest.start
    cdef int index
    for index in range(1, layout.count):
        if layout.runs[index].end - layout.runs[index].start < least:
            smallest = &layout.runs[index]
            least = smallest.end - smallest.start
    if run.end - run.start > least:
        smallest[0] = run


cdef inline void add_run(Region* region, FreeSet* own, Block* seed, Layout* layout) noexcept nogil:
    """Add the free addresses around a block, in place of the fewest so far if the layout is full."""
    # Only a block with a free neighbour can have been reached from another.
    if is_free_for(&region.heap, own, seed.before) or is_free_for(&region.heap, own, seed.after):
        if is_in_a_run(layout, seed.address):
            return
    cdef Block* first = seed
    cdef Block* last = seed
    while is_free_for(&region.heap, own, first.before):
        first = first.before
    while is_free_for(&region.heap, own, last.after):
        last = last.after

    cdef PageTable* pages = &region.state.pages
    cdef Run run = Run(first.address, first.address, end_of(last), end_of(last))
    if page_at(pages, run.start) == NULL:
        run.whole_from = next_page_edge(pages, run.start)
    if next_page_edge(pages, run.end) != run.end:
        run.whole_to = page_start(pages, run.end)
    if run.whole_from > run.whole_to:  # It is inside one page.
        return
    if layout.count < MOST_RUNS:
        layout.runs[layout.count] = run
        layout.count += 1
    else:
        replace_smallest(layout, run)


cdef inline void add_runs(
    Region* region, FreeSet* own, FreeSet* blocks, size_t size, Layout* layout
) noexcept nogil:
    cdef Walk walk = Walk(size // 16, False, False, 0)
    cdef Block* block = walk_from(&walk, blocks, LARGE, GRANULE)
    while block != NULL:
        add_run(region, own, block, layout)
        block = walk_after(&walk, block)


cdef inline int most_pages_first(const void* first, const void* second) noexcept nogil:
    cdef const Run* one = <const Run*>first
    cdef const Run* other = <const Run*>second
    if one.whole_to - one.whole_from != other.whole_to - other.whole_from:
        return -1 if one.whole_to - one.whole_from > other.whole_to - other.whole_from else 1
    return -1 if one.start < other.start else 1


cdef inline void put_in_order(Layout* layout) noexcept nogil:
    """The run with the most bytes before its whole pages goes first, and with the most after them last."""
    cdef Run* runs = layout.runs
    cdef int index, last = layout.count - 1
    for index in range(1, layout.count):
        if runs[index].whole_from - runs[index].start > runs[0].whole_from - runs[0].start:
            runs[0], runs[index] = runs[index], runs[0]
    for index in range(1, last):
        if runs[index].end - runs[index].whole_to > runs[last].end - runs[last].whole_to:
            runs[last], runs[index] = runs[index], runs[last]
    if last > 1:
        qsort(runs + 1, last - 1, sizeof(Run), most_pages_first)


cdef inline size_t lay_out(
    Region* region, FreeSet* own, size_t size, size_t alignment, Layout* layout
) noexcept nogil:
    """Return how many bytes are lacking. If none, the runs' `start` and `end` are the pieces, in order."""
    layout.count = 0
    add_runs(region, own, own, size, layout)
    add_runs(region, own, &region.heap.idle, size, layout)
    put_in_order(layout)
    cdef Run run
    cdef int index, found = layout.count
    layout.count = 0
    for index in range(found):
        run = layout.runs[index]
        run.start = round_up(run.start, alignment) if layout.count == 0 else run.whole_from
        if run.end - run.start >= size:
            run.end = next_page_edge(&region.state.pages, run.start + size)
            if layout.count and run.start < layout.runs[0].start:  # The span may begin in this page too.
                run.end = min(run.end, layout.runs[0].start)
        elif index < found - 1:
            run.end = run.whole_to
        size -= min(size, run.end - run.start)
        layout.runs[layout.count] = run
        layout.count += run.end != run.start
        if not size:
            break
    return size
