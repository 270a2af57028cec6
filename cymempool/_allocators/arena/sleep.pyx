"""Which of an arena's pages move in a sleep or a wake, and what must be true first."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, qsort

from cymempool._allocators.arena.backing cimport (
    ABSENT,
    IN_TRANSIT,
    ON_DEVICE,
    ON_HOST,
    RESIDENT,
    Page,
    new_page,
)
from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.heap cimport ASLEEP, NATIVE, OVERFLOW
from cymempool._allocators.arena.host_pages cimport (
    HostPages,
    create_host_page,
    make_room_on_host,
    reuse_host_page,
    shelve_host_page,
)
from cymempool._allocators.arena.page_table cimport Change, Mapping, Range, begin_change, end_change
from cymempool._allocators.arena.regions cimport region_after
from cymempool._allocators.arena.relocate cimport Move, drop_pages, reattach, relocate, set_state
from cymempool._allocators.arena.shrink cimport give_back_idle, shrink_to
from cymempool._allocators.arena.spans cimport drop_unused_spans
from cymempool._allocators.arena.state cimport MOVING, Region, wait_for_moves
from cymempool._allocators.arena.stream_lists cimport reclaim
from cymempool._allocators.arena.tiers cimport sort_into_tiers
from cymempool._base.atomic cimport load, store
from cymempool._base.bits cimport lowest_bit
from cymempool._base.clock cimport nap, now
from cymempool._base.host_room cimport host_room
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport (
    AT_LIMIT,
    CAPTURING,
    NO_HOST_MEMORY,
    NO_MEMORY,
    NO_RECORDS,
    OK,
    SHARED,
    STILL_BUSY,
    WAIT_FAILED,
)
from cymempool._base.table cimport Entry, table_after
from cymempool._core.shrinkers cimport trim_other_pools
from cymempool._driver cimport cuda
from cymempool._driver.device cimport device_room
from cymempool._driver.loader cimport check
from cymempool._streams.capture cimport is_any_announced, is_in_a_capture
from cymempool._streams.progress cimport EAGER, Wait, new_wait, wait_until_passed
from cymempool._streams.timeline cimport current_epoch, device_timeline, legacy_timeline


cdef double SECONDS_BETWEEN_SIGNALS = 0.05

cdef struct Moves:
    Move* each
    size_t count

ctypedef bint (*Filter)(Order*, Page*) noexcept nogil


cdef bint is_any_capturing(State* state) noexcept nogil:
    """On any device that can reach the pages."""
    cdef uint64_t devices = load(&state.pages.backing.accessors)
    while devices and not is_any_announced(lowest_bit(devices)):
        devices &= devices - 1
    return devices != 0 or is_in_a_capture(legacy_timeline(state.pages.backing.device))


cdef Region* region_around(State* state, Entry* mapping) noexcept nogil:
    """Under the lock."""
    cdef Range* around = state.pages.ranges
    while mapping.key - around.base >= around.size:
        around = around.next
    return <Region*>around.region


cdef Status find_obstacle(State* state, Order* order) noexcept nogil:
    """What would stop a sleep now, so that one device does not move before the next one refuses."""
    cdef Status status = CAPTURING if is_any_capturing(state) else OK
    lock(&state.lock)
    cdef Entry* entry = table_after(&state.pages.mappings, NULL)
    while entry != NULL and status == OK:
        if (<Mapping*>entry).page.pins and is_chosen(order, region_around(state, entry)):
            status = SHARED
        entry = table_after(&state.pages.mappings, entry)
    unlock(&state.lock)
    return status


cdef set awake_tags(State* state):
    """Those of the regions that have a page which is not asleep. 0 stands for what is in none."""
    cdef set tags = set()
    cdef Region* region = &state.region
    cdef Entry* entry
    while region != NULL:
        lock(&state.lock)
        entry = table_after(&state.pages.mappings, NULL)
        while entry != NULL and ((<Mapping*>entry).page.is_asleep or region_around(state, entry) != region):
            entry = table_after(&state.pages.mappings, entry)
        unlock(&state.lock)
        if entry != NULL:
            tags.add(region.entry.key)
        region = region_after(region)
    return tags


cdef Status wait_for_devices(State* state, uint64_t epoch, double seconds) noexcept nogil:
    """Wait for all work of every device that can reach the pages."""
    if is_any_capturing(state):
        return CAPTURING
    cdef uint64_t devices = load(&state.pages.backing.accessors)
    cdef Wait wait = new_wait(seconds)
    while devices:
        if not wait_until_passed(device_timeline(lowest_bit(devices)), epoch, &wait):
            return STILL_BUSY if now() >= wait.deadline else WAIT_FAILED
        devices &= devices - 1
    return OK


cdef int wait_for_users(State* state) except -1:
    """The long wait, before other threads are held up, as queued work may need them. Ctrl-C ends it."""
    cdef uint64_t epoch = current_epoch()
    cdef Status status = STILL_BUSY
    while status == STILL_BUSY:
        PyErr_CheckSignals()
        with nogil:
            status = wait_for_devices(state, epoch, SECONDS_BETWEEN_SIGNALS)
    return check(status)


cdef Status stop_users(State* state, Order* order) noexcept nogil:
    """Hold up allocations until `resume_users`, and make idle what has been freed."""
    lock(&state.lock)
    wait_for_moves(state)
    state.detours |= MOVING
    unlock(&state.lock)
    cdef Status status = wait_for_devices(state, current_epoch(), max(order.seconds, 1.0))
    if status == OK:
        reclaim(state, EAGER, True)
    return status


cdef void resume_users(State* state, Order* order, Moves* moves) noexcept nogil:
    cdef size_t index
    cdef Region* region = &state.region
    lock(&state.lock)
    for index in range(moves.count):
        moves.each[index].page.state = RESIDENT
    while region != NULL and moves.count:
        if is_chosen(order, region):
            sort_into_tiers(region)
        region = region.next
    store(&state.peak_reserved, max(state.peak_reserved, state.reserved))
    state.detours &= ~MOVING
    unlock(&state.lock)
    free(moves.each)


cdef inline bint is_chosen(Order* order, Region* region) noexcept nogil:
    cdef size_t tag = region.entry.key
    return not order.chosen_count or (tag < order.chosen_count and order.chosen[tag])


cdef Status give_back_chosen(State* state, Order* order, int tier, size_t* given) noexcept nogil:
    """Pages with no live byte are not worth moving."""
    cdef Region* region = &state.region
    cdef Status status = OK
    while region != NULL and status == OK:
        if is_chosen(order, region):
            status = give_back_idle(region, tier, given)
        region = region_after(region)
    return status


cdef Status drop_chosen_spans(State* state, Order* order) noexcept nogil:
    """A page that moves is mapped anew in each of its spans, which is dear for a host page."""
    cdef Region* region = &state.region
    cdef Status status = OK
    while region != NULL and status == OK:
        if is_chosen(order, region):
            status = drop_unused_spans(region)
        region = region_after(region)
    return status


cdef Status list_pages(State* state, Order* order, Filter wanted, Moves* moves) noexcept nogil:
    """Mark the pages that are to move as in transit, and list them by address, the overflowed last."""
    lock(&state.lock)
    while state.in_transit:
        unlock(&state.lock)
        nap(50)
        lock(&state.lock)
    moves.each = <Move*>calloc(state.pages.mappings.count + 1, sizeof(Move))
    cdef Status status = OK if moves.each != NULL else NO_RECORDS
    cdef Entry* entry = table_after(&state.pages.mappings, NULL)
    cdef Region* region
    cdef Page* page
    while entry != NULL and status == OK:
        page, region = (<Mapping*>entry).page, region_around(state, entry)
        if (<Mapping*>entry).span == NULL and is_chosen(order, region) and wanted(order, page):
            page.state = IN_TRANSIT
            moves.each[moves.count].address, moves.each[moves.count].page = entry.key, page
            moves.count += 1
            region.drops += wanted == should_sleep and not order.keep
            status = SHARED if page.pins else OK
        entry = table_after(&state.pages.mappings, entry)
    unlock(&state.lock)
    if status == OK:
        qsort(moves.each, moves.count, sizeof(Move), overflowed_last)
    return status


cdef int overflowed_last(const void* first, const void* second) noexcept nogil:
    cdef const Move* one = <const Move*>first
    cdef const Move* other = <const Move*>second
    if one.page.has_overflowed != other.page.has_overflowed:
        return 1 if one.page.has_overflowed else -1
    return -1 if one.address < other.address else 1


cdef void dispose(State* state, Moves* moves, bint keep_host) noexcept nogil:
    cdef Page* other
    cdef size_t index
    for index in range(moves.count):
        other = moves.each[index].other
        if other != NULL and other.location == ON_HOST:
            shelve_host_page(&state.pages.host, other, keep_host)
        elif other != NULL:
            state.pages.backing.destroy(&state.pages.backing, other)
            free(other)


# Sleeping.

cdef bint should_sleep(Order* order, Page* page) noexcept nogil:
    if order.keep:
        return not page.is_asleep
    return page.location != ABSENT and (order.chosen_count or not page.is_asleep)


cdef Status sleep_arena(State* state, Order* order) noexcept nogil:
    """Call without the GIL."""
    cdef Moves moves = Moves(NULL, 0)
    cdef Change change
    cdef size_t _ = 0
    cdef Status status = (
        stop_users(state, order)
        or drop_chosen_spans(state, order)
        or give_back_chosen(state, order, NATIVE, &order.moved)
        or give_back_chosen(state, order, OVERFLOW, &_)
        or give_back_chosen(state, order, ASLEEP, &_)
        or list_pages(state, order, should_sleep, &moves)
        or begin_change(&state.pages, &change)
    )
    if status == OK:
        if order.keep:
            status = move_out(state, order, moves)
        else:
            status = add_absent_pages(&moves) or drop_pages(state, moves.each, moves.count, &order.moved)
        dispose(state, &moves, False)
        end_change(&state.pages, &change, status)
    resume_users(state, order, &moves)
    return status


cdef Status move_out(State* state, Order* order, Moves moves) noexcept nogil:
    """Overflowed pages fall asleep where they are, so that a later sleep of all that is awake spares them."""
    cdef size_t index, count = moves.count
    while moves.count and moves.each[moves.count - 1].page.has_overflowed:
        moves.count -= 1
    cdef Status status = add_host_pages(&state.pages.host, order, &moves)
    status = status or relocate(state, moves.each, moves.count, &order.moved)
    for index in range(moves.count, count if status == OK else 0):
        set_state(state, moves.each[index].page, True, False)
    return status


cdef Status add_host_pages(HostPages* host, Order* order, Moves* moves) noexcept nogil:
    """All are had before anything moves."""
    cdef Move* move
    cdef Status status = OK
    cdef size_t index
    for index in range(moves.count):
        move = &moves.each[index]
        move.other = reuse_host_page(host, move.page.size)
        order.needed += move.page.size if move.other == NULL else 0
    if order.needed and not make_room_on_host(host, order.needed):
        order.room = host_room()
        return NO_HOST_MEMORY
    for index in range(moves.count):
        move = &moves.each[index]
        if move.other == NULL:
            status = create_host_page(host, move.page.size, &move.other)
            if status != OK:
                break
            order.room += move.page.size
    return status


cdef Status add_absent_pages(Moves* moves) noexcept nogil:
    cdef size_t index
    for index in range(moves.count):
        moves.each[index].other = new_page(moves.each[index].page.size, ABSENT)
        if moves.each[index].other == NULL:
            return NO_RECORDS
    return OK


# Waking.

cdef bint should_wake(Order* order, Page* page) noexcept nogil:
    return page.is_asleep or (page.has_overflowed and not order.chosen_count)


cdef Status wake_arena(State* state, Order* order) noexcept nogil:
    """Call without the GIL. What has been on the device must fit, but what has overflowed need not."""
    cdef Moves moves = Moves(NULL, 0)
    cdef Change change
    cdef size_t spare = 0, _ = 0
    cdef Status status = (
        stop_users(state, order)
        or give_back_chosen(state, order, ASLEEP, &_)
        or give_back_chosen(state, order, OVERFLOW, &_)
        or list_pages(state, order, should_wake, &moves)
        or make_room_on_device(state, order, &moves, &spare)
        or begin_change(&state.pages, &change)
    )
    if status == OK:
        status = bring_back(state, order, &moves, spare)
        dispose(state, &moves, order.keep and status == OK)
        status = end_change(&state.pages, &change, status)
    resume_users(state, order, &moves)
    return status


cdef Status measure_room(State* state, Order* order, size_t* spare) noexcept nogil:
    """What has been on the device before may use the headroom. The `spare` bytes leave it free."""
    cdef size_t on_device = 0
    cdef Status status = device_room(state.pages.backing.device, &on_device)
    lock(&state.lock)
    cdef size_t under_limit = state.limit - min(state.limit, <size_t>state.reserved)
    cdef size_t to_grow = min(under_limit, on_device - min(on_device, state.headroom))
    unlock(&state.lock)
    order.room = min(under_limit, on_device)
    spare[0] = to_grow - min(to_grow, order.needed)
    if status != OK or order.needed <= order.room:
        return status
    return AT_LIMIT if under_limit < on_device else NO_MEMORY


cdef Status make_room_on_device(State* state, Order* order, Moves* moves, size_t* spare) noexcept nogil:
    cdef size_t index, overflowed = 0
    cdef Page* page
    for index in range(moves.count):
        page = moves.each[index].page
        if page.has_overflowed:
            overflowed += page.size
        elif page.location != ON_DEVICE:
            order.needed += page.size
    cdef Status status = measure_room(state, order, spare)
    if status > OK or (status == OK and spare[0] >= overflowed):
        return status
    cdef size_t reserved = load(&state.reserved)
    cdef size_t lacking = order.needed - min(order.needed, order.room) + overflowed
    if may_unmap_unasked(state):
        status = shrink_to(state, 0 if overflowed else reserved - min(reserved, lacking), True, True)
        status = status or measure_room(state, order, spare)
    if status != NO_MEMORY:
        return status
    trim_other_pools(state.pages.backing.device, &state.shrinker)
    return measure_room(state, order, spare)


cdef Status bring_back(State* state, Order* order, Moves* moves, size_t spare) noexcept nogil:
    """The new pages are all had before anything moves. Those that are to move end up first in the list."""
    cdef size_t index, count = 0
    cdef Status status = OK
    cdef Move move
    for index in range(moves.count):
        move = moves.each[index]
        if move.page.is_detached and move.page.location != ABSENT:
            status = reattach(state, &move)
        if status == OK and move.page.has_overflowed:
            status = place_overflowed(state, &move, &spare)
        elif status == OK and move.page.location != ON_DEVICE:
            status = create_device_page(state, move.page.size, &move.other)
        if status != OK:
            return status
        if move.other != NULL:
            moves.each[index] = moves.each[count]
            moves.each[count] = move
            count += 1
    status = relocate(state, moves.each, count, &order.moved)
    for index in range(moves.count if status == OK else 0):
        if moves.each[index].page.location == ON_HOST:  # It had overflowed, and still does not fit.
            set_state(state, moves.each[index].page, False, False)
    return status


cdef Status place_overflowed(State* state, Move* move, size_t* spare) noexcept nogil:
    """Give it a device page while any is spare. If not it stays on the host, or returns there."""
    cdef size_t size = move.page.size
    cdef Status status
    if size <= spare[0]:
        status = create_device_page(state, size, &move.other)
        if cuda.result_of(status) != cuda.CUDA_ERROR_OUT_OF_MEMORY:
            spare[0] -= size
            return status
        spare[0] = 0
    if move.page.location == ON_HOST:
        return OK
    move.other = reuse_host_page(&state.pages.host, size)
    if move.other != NULL:
        return OK
    if not make_room_on_host(&state.pages.host, size):
        return NO_HOST_MEMORY
    return create_host_page(&state.pages.host, size, &move.other)


cdef Status create_device_page(State* state, size_t size, Page** page) noexcept nogil:
    cdef Page* made = new_page(size, ON_DEVICE)
    cdef Status status = NO_RECORDS
    if made != NULL:
        status = state.pages.backing.create(&state.pages.backing, made, NULL, NULL)
    if status == OK:
        page[0] = made
    else:
        free(made)
    return status
