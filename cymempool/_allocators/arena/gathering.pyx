"""Closing branches (see branch.pxd).

Whatever needs the whole truth (statistics, a trim, a shortage, a pointer that is not in the raw map)
gathers the branches first: their blocks join the arena's heap, and their allocations its map, as if they
had always been there.
"""

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free

from cymempool._allocators.arena.heap cimport Block, stamp_of, unlist
from cymempool._allocators.arena.lanes cimport put_in_lane_as_of
from cymempool._allocators.arena.recent cimport spill
from cymempool._allocators.arena.state cimport BRANCHES
from cymempool._base.atomic cimport fetch_add, load, store, store_pointer
from cymempool._base.clock cimport now
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.lock cimport lock, stop_guarding, unlock
from cymempool._base.records cimport drop_record, move_records
from cymempool._base.table cimport Table, table_after
from cymempool._core.contract cimport AllocatorCore, Grant, Ledger
from cymempool._core.raw cimport insert_compiled, stock_raw
from cymempool._driver.timeline cimport Timeline, hold, let_go


cdef double PAUSE_SECONDS = 0.01  # no branch opens after a gathering, as its cause is likely to recur
cdef double OLD_SECONDS = 1  # an older branch is closed before the arena grows, as its thread may be gone


cdef bint may_open(State* state, double moment) noexcept nogil:
    return not load(&state.shortages) and microseconds(moment) > load(&state.paused_until)


cdef inline uint64_t microseconds(double seconds) noexcept nogil:
    return <uint64_t>(seconds * 1e6)


cdef void gather(State* state) noexcept nogil:
    """Close every branch, and let none open for a moment."""
    if load(&state.has_branches):
        store(&state.paused_until, microseconds(now() + PAUSE_SECONDS))
        close_all(state, INFINITY)


cdef bint begin_shortage(State* state) noexcept nogil:
    """Gather, and let no branch open until `end_shortage`. False if no thread has ever collided."""
    fetch_add(&state.shortages, 1)
    gather(state)
    return load(&state.has_branches) != 0


cdef void end_shortage(State* state) noexcept nogil:
    fetch_add(&state.shortages, -1)


cdef void gather_old(State* state) noexcept nogil:
    if load(&state.has_branches):
        close_all(state, now() - OLD_SECONDS)


cdef void close_all(State* state, double opened_before) noexcept nogil:
    cdef Branch* branch
    cdef void* dropped = NULL
    cdef int index
    for index in range(BRANCHES):
        branch = <Branch*>load(&state.branches[index])
        if branch != NULL and is_open(branch, opened_before):
            dropped = dropped if dropped != NULL else drop_gil()
            close_branch(state, branch, opened_before)
    retake_gil(dropped)


cdef bint is_open(Branch* branch, double opened_before) noexcept nogil:
    lock(&branch.lock)
    cdef bint answer = branch.timeline != NULL and branch.since < opened_before
    unlock(&branch.lock)
    return answer


cdef void close_branch(State* state, Branch* branch, double opened_before) noexcept nogil:
    cdef Block* chunk
    lock(&branch.lock)
    cdef Timeline* timeline = branch.timeline if branch.since < opened_before else NULL
    if timeline != NULL:
        lock(&state.lock)
        hand_over_allocations(<AllocatorCore>state.core, branch)
        spill(&branch.heap, &branch.recent, &branch.heap.idle, 0)
        while branch.chunks != NULL:
            chunk, branch.chunks = branch.chunks, branch.chunks.next
            graft(state, chunk, timeline, branch.newest)
        move_records(&branch.heap.records, &state.heap.records, branch.heap.records.spare_count)
        unlock(&state.lock)
        branch.held = 0
        store_pointer(<void**>&branch.timeline, NULL)
        fetch_add(&(<AllocatorCore>state.core)._apart, -1)
    unlock(&branch.lock)
    if timeline != NULL:
        let_go(timeline)


cdef void hand_over_allocations(AllocatorCore core, Branch* branch) noexcept nogil:
    cdef Block* block = <Block*>table_after(&branch.live, NULL)
    while block != NULL and stock_raw(core):
        insert_compiled(core, Grant(block.address, <uintptr_t>block), stamp_of(block), hold(branch.timeline))
        block = <Block*>table_after(&branch.live, &block.entry)
    free(branch.live.buckets)
    branch.live = Table(NULL, NULL, 0, 0)
    core._ledger.used += branch.ledger.used
    core._ledger.live_count += branch.ledger.live_count
    core._ledger.total_count += branch.ledger.total_count
    core._ledger.credit -= branch.ledger.peak_used
    branch.ledger = Ledger(0, 0, 0, 0, 0)


cdef void graft(State* state, Block* chunk, Timeline* timeline, uint64_t moment) noexcept nogil:
    """Put the blocks inside a chunk in its place, and the free ones in the stream's lane."""
    cdef Block* first = <Block*>chunk.link
    cdef Block* last = NULL
    cdef Block* unused = NULL
    cdef Block* block = first
    while block != NULL:
        if block.owner != NULL:
            unlist(block)
            block.next, unused = unused, block
        block.bin = chunk.bin
        last, block = block, block.after
    first.before, last.after = chunk.before, chunk.after
    if first.before != NULL:
        first.before.after = first
    if last.after != NULL:
        last.after.before = last
    drop_record(&state.heap.records, chunk)
    while unused != NULL:
        block, unused = unused, unused.next
        put_in_lane_as_of(state, block, timeline, moment)


cdef void free_branches(State* state) noexcept nogil:
    """For a dying arena, whose branches are closed."""
    cdef int index
    for index in range(BRANCHES):
        if state.branches[index]:
            stop_guarding(&(<Branch*>state.branches[index]).lock)
            free(<void*>state.branches[index])
