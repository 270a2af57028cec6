"""Opening a thread's branch (see branch.pxd), serving the thread from it, and keeping it stocked."""

from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdlib cimport free

from cymempool._allocators.arena.branch cimport Branch
from cymempool._allocators.arena.fit cimport take_block
from cymempool._allocators.arena.gathering cimport close_branch, gather, gather_old, may_open
from cymempool._allocators.arena.grow cimport serve
from cymempool._allocators.arena.heap cimport (
    LARGE,
    SMALL_BELOW,
    UNIT,
    Block,
    add_range,
    give,
    set_stamp,
    stamp_of,
    zone_of,
)
from cymempool._allocators.arena.lanes cimport put_in_lane
from cymempool._allocators.arena.placement cimport GRANULE
from cymempool._allocators.arena.recent cimport MOST_RECENT, keep_recent, spill, take_recent
from cymempool._allocators.arena.state cimport BRANCHES
from cymempool._base.atomic cimport fetch_add, load, load_pointer, replace, store_pointer
from cymempool._base.bits cimport round_down, round_up
from cymempool._base.clock cimport now
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.lines cimport calloc_on_own_lines
from cymempool._base.lock cimport guard_across_fork, lock, stop_guarding, unlock
from cymempool._base.records cimport move_records, stock
from cymempool._base.status cimport OK
from cymempool._base.table cimport Entry, table_insert, table_link_to, table_unlink
from cymempool._core.contract cimport AllocatorCore, Ledger, Request, count_allocation, count_free, note_peak
from cymempool._core.deferred cimport drain, is_drain_due
from cymempool._core.siblings cimport NOTHING
from cymempool._core.take cimport admit
from cymempool._driver.timeline cimport hold, let_go, this_thread, ticket


cdef enum:
    COLLISIONS = 32  # within BURST_SECONDS, open a branch
    RECORDS_AT_ONCE = 32
    LEAST_CHUNK = 64 << 10
    LARGEST_SHARED_CHUNK = 256 << 20
    SLACK = 32 << 20  # a branch holds no more than this and twice its peak

cdef double BURST_SECONDS = 0.01


cdef inline Branch* own_branch(State* state) noexcept nogil:
    return <Branch*>load(&state.branches[this_thread() % BRANCHES])


cdef inline Branch* branch_if_open(State* state) noexcept nogil:
    """This thread's, unless it is closed. Another thread may close it before it is locked."""
    cdef Branch* branch = own_branch(state)
    return branch if branch != NULL and load_pointer(<void**>&branch.timeline) != NULL else NULL


cdef void note_collision(State* state, void* argument, Timeline* timeline) noexcept nogil:
    cdef Branch* branch = own_branch(state)
    if branch == NULL:
        add_branch(state)
        return
    cdef double moment = now()
    lock(&branch.lock)
    if branch.timeline == NULL:
        if moment - branch.since > BURST_SECONDS:
            branch.since, branch.collisions = moment, 0
        branch.collisions += 1
        if branch.collisions >= COLLISIONS and may_open(state, moment):
            branch.argument, branch.collisions = argument, 0
            store_pointer(<void**>&branch.timeline, hold(timeline))
            fetch_add(&(<AllocatorCore>state.core)._apart, 1)
    unlock(&branch.lock)


cdef void add_branch(State* state) noexcept nogil:
    cdef Branch* branch = <Branch*>calloc_on_own_lines(sizeof(Branch))
    if branch == NULL:
        return
    guard_across_fork(&branch.lock)  # later than the arena's, so that a fork takes it first
    fetch_add(&state.has_branches, 1)
    if not replace(&state.branches[this_thread() % BRANCHES], 0, <uint64_t>branch):
        stop_guarding(&branch.lock)
        free(branch)


cdef uintptr_t allocate_in_branch(State* state, size_t size, void* argument) noexcept nogil:
    """0 if this thread has no branch for the stream, or the branch can get no room."""
    cdef Branch* branch = branch_if_open(state)
    cdef Block* block = NULL
    cdef int restocks = 2  # records, and then a chunk
    while branch != NULL:
        lock(&branch.lock)
        if branch.timeline == NULL or branch.argument != argument:
            unlock(&branch.lock)
            break
        block = take_from(branch, round_up(size, UNIT))
        if block != NULL:
            return hand_out(state, branch, block, size)
        if not restocks:
            unlock(&branch.lock)
            break
        restock(state, branch, round_up(size, UNIT))
        restocks -= 1
    return 0


cdef inline Block* take_from(Branch* branch, size_t size) noexcept nogil:
    cdef Block* block = take_recent(&branch.recent, size, UNIT)
    if block != NULL or branch.heap.records.spare_count < 2:
        return block
    if branch.recent.count < MOST_RECENT:
        block = take_block(&branch.heap, NULL, zone_of(size), size, UNIT)
        if block != NULL or branch.recent.count == 0:
            return block
    spill(&branch.heap, &branch.recent, &branch.heap.idle, 0)
    return take_block(&branch.heap, NULL, zone_of(size), size, UNIT)


cdef inline uintptr_t hand_out(State* state, Branch* branch, Block* block, size_t size) noexcept nogil:
    """Record an allocation, and unlock the branch."""
    cdef uintptr_t ptr = block.address
    cdef Ledger* whole = &(<AllocatorCore>state.core)._ledger
    cdef size_t peak = branch.ledger.peak_used
    set_stamp(block, size)
    table_insert(&branch.live, &block.entry)
    count_allocation(&branch.ledger, size)
    cdef size_t rise = branch.ledger.peak_used - peak
    unlock(&branch.lock)
    if rise:
        lock(&state.lock)
        whole.credit += rise
        note_peak(whole)
        unlock(&state.lock)
    return ptr


cdef bint free_in_branch(State* state, uintptr_t ptr, void* argument, bint on_its_own) noexcept nogil:
    """Free, if this thread's branch has the pointer and the stream is the branch's, or `on_its_own`."""
    cdef Branch* branch = branch_if_open(state)
    if branch == NULL:
        return False
    lock(&branch.lock)
    cdef Entry** link = table_link_to(&branch.live, ptr)
    cdef Block* block = <Block*>link[0] if on_its_own or branch.argument == argument else NULL
    if block != NULL:
        table_unlink(&branch.live, link)
        count_free(&branch.ledger, stamp_of(block))
        branch.newest = ticket(branch.timeline)
        if not keep_recent(&branch.recent, block):
            give(&branch.heap, &branch.heap.idle, block, 0)
    unlock(&branch.lock)
    return block != NULL


cdef size_t chunk_size(Branch* branch, size_t size) noexcept nogil:
    """Blocks merge only within a chunk, so chunks get larger than one request as the branch does."""
    cdef size_t shared = min(branch.held // 4, <size_t>LARGEST_SHARED_CHUNK)
    if zone_of(size) == LARGE:
        return max(size, round_down(shared, GRANULE))
    # Small too, so that what outlives the branch is in the small zone, and its gaps serve the next one.
    return max(size, min(round_down(shared, UNIT) + LEAST_CHUNK, <size_t>SMALL_BELOW - UNIT))


cdef void restock(State* state, Branch* branch, size_t size) noexcept nogil:
    """Unlock an open branch that cannot serve a request, and get it what it lacks."""
    cdef Request request
    request.size = chunk_size(branch, size) if branch.heap.records.spare_count >= 2 else 0
    request.alignment = UNIT
    request.timeline = hold(branch.timeline)
    request.may_run_python = request.may_wait = request.in_capture = False
    request.outlook = NOTHING
    cdef bint is_wasteful = branch.held + request.size > 2 * (branch.ledger.peak_used + size) + SLACK
    unlock(&branch.lock)

    cdef void* dropped = drop_gil()
    gather_old(state)
    if is_drain_due():
        drain(<AllocatorCore>state.core, False)
    if is_wasteful:
        close_branch(state, branch, INFINITY)
    elif not borrow(state, branch, &request, zone_of(size)):
        gather(state)
    let_go(request.timeline)
    retake_gil(dropped)


cdef bint borrow(State* state, Branch* branch, Request* request, int zone) noexcept nogil:
    """Get a branch records and, if the request has a size, a chunk."""
    cdef Block* chunk = NULL
    lock(&state.lock)
    state.in_transit += 1  # so that a request that misses the chunk waits
    unlock(&state.lock)
    # Trying for what can never fit would give back every idle page.
    cdef bint is_served = request.size == 0 or (
        admit(<AllocatorCore>state.core, request.size) == OK and serve(state, request, &chunk) == OK
    )
    if is_served:
        lend(state, branch, request.timeline, chunk, zone)
    lock(&state.lock)
    state.in_transit -= 1
    unlock(&state.lock)
    return is_served


cdef void lend(State* state, Branch* branch, Timeline* timeline, Block* chunk, int zone) noexcept nogil:
    """Give a branch records and the chunk, if any, unless it has been closed meanwhile."""
    lock(&branch.lock)
    lock(&state.lock)
    cdef bint is_wanted = (
        branch.timeline == timeline
        and not (<AllocatorCore>state.core)._closed
        and stock(&state.heap.records, sizeof(Block), RECORDS_AT_ONCE)
    )
    if is_wanted and branch.heap.records.spare_count < RECORDS_AT_ONCE:
        move_records(&state.heap.records, &branch.heap.records, RECORDS_AT_ONCE)
    if chunk != NULL and is_wanted:
        chunk.link = <Block**>add_range(&branch.heap, &branch.heap.idle, zone, chunk.address, chunk.size)
        chunk.next, branch.chunks = branch.chunks, chunk
        branch.held += chunk.size
        branch.newest = ticket(timeline)
    elif chunk != NULL:
        put_in_lane(state, chunk, timeline)
    unlock(&state.lock)
    unlock(&branch.lock)
