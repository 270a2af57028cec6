"""Moving pages between the device and the host, under the same addresses.

For the copy, the device's page is mapped at a second address, as that costs a sixth of what a host page does.
Mapping does not wait for the GPU, so one batch is mapped and another unmapped while a third is being copied.
"""

from cymempool._allocators.arena.backing cimport ABSENT, ATTEMPTS, ON_DEVICE, ON_HOST, Backing
from cymempool._allocators.arena.page_table cimport Mapping
from cymempool._allocators.arena.tiers cimport count_page
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport OK
from cymempool._driver cimport cuda
from cymempool._streams.fence cimport synchronize
from cymempool._streams.lookup cimport service_stream
from cymempool._streams.timeline cimport Timeline


cdef enum:
    BATCH_SIZE = 256 << 20


cdef Status unmap(Backing* backing, Page* page, uintptr_t address) noexcept nogil:
    cdef Status status = OK
    cdef int _
    for _ in range(ATTEMPTS):
        status = backing.unmap(backing, page, address)
        if status == OK:
            break
    return status


cdef Status finish_copies(Timeline* stream) noexcept nogil:
    cdef Status status = OK
    cdef int _
    for _ in range(ATTEMPTS):
        status = synchronize(stream)
        if status == OK:
            break
    return status


cdef Status attach(Backing* backing, Page* page, uintptr_t address) noexcept nogil:
    cdef Status status = backing.map(backing, page, address)
    if status == OK:
        status = backing.grant(backing, address, page.size)
        if status != OK:
            unmap(backing, page, address)
    return status


cdef Status attach_everywhere(Backing* backing, Page* page, Page* memory) noexcept nogil:
    """Map some memory at each of a page's addresses that has none, or has other memory."""
    cdef Mapping* mapping = <Mapping*>page.mappings
    cdef Status status = OK
    while mapping != NULL and status == OK:
        if not mapping.is_detached and mapping.handle != memory.handle:
            status = unmap(backing, page, mapping.entry.key)
            mapping.is_detached = status == OK
        if mapping.is_detached:
            status = backing.map(backing, memory, mapping.entry.key)
            mapping.is_detached = status != OK
            status = status or backing.grant(backing, mapping.entry.key, memory.size)
            mapping.handle = memory.handle if status == OK else 0  # Without access it must be mapped anew.
        mapping = mapping.next
    return status


cdef Status detach_everywhere(Backing* backing, Page* page) noexcept nogil:
    cdef Mapping* mapping = <Mapping*>page.mappings
    cdef Status status = OK
    while mapping != NULL and status == OK:
        if not mapping.is_detached:
            status = unmap(backing, page, mapping.entry.key)
            mapping.is_detached = status == OK
        mapping = mapping.next
    return status


cdef void set_state(State* state, Page* page, bint is_asleep, bint is_detached) noexcept nogil:
    lock(&state.lock)
    count_page(state, page, -1)
    page.is_asleep, page.is_detached = is_asleep, is_detached
    count_page(state, page, 1)
    unlock(&state.lock)


cdef Status reattach(State* state, Move* move) noexcept nogil:
    """Map a page at its addresses again. If the driver refuses, it sleeps unmapped until a wake succeeds."""
    cdef Page* page = move.page
    cdef Status status = attach_everywhere(&state.pages.backing, page, page)
    set_state(state, page, status != OK or (page.is_asleep and page.location != ON_DEVICE), status != OK)
    return status


cdef Status swap(State* state, Move* move) noexcept nogil:
    """Put the other page at the addresses."""
    cdef Backing* backing = &state.pages.backing
    cdef Status status = detach_everywhere(backing, move.page)
    if status == OK:
        status = attach_everywhere(backing, move.page, move.other)
        if status != OK:
            detach_everywhere(backing, move.page)
    if status != OK and move.page.location != ABSENT:
        reattach(state, move)
    return status


cdef void commit(State* state, Move* move) noexcept nogil:
    """The page in the table takes the other's memory, and the other takes what it had."""
    cdef Page* page = move.page
    cdef Page* other = move.other
    lock(&state.lock)
    count_page(state, page, -1)
    page.handle, other.handle = other.handle, page.handle
    page.location, other.location = other.location, page.location
    page.is_asleep, page.is_detached = page.location != ON_DEVICE, False
    page.has_overflowed &= page.location != ON_DEVICE
    count_page(state, page, 1)
    unlock(&state.lock)


cdef inline bint goes_out(Move* move) noexcept nogil:
    return move.other.location == ON_HOST


cdef inline Page* device_page(Move* move) noexcept nogil:
    return move.page if goes_out(move) else move.other


cdef Status prepare(State* state, Move* move) noexcept nogil:
    """Leave the host's page at the address, and the device's at the alias. A dropped page needs no alias."""
    if move.page.location == ABSENT:
        return swap(state, move)
    cdef Status status = attach(&state.pages.backing, device_page(move), move.alias)
    if status == OK and goes_out(move):
        status = swap(state, move)
        if status != OK:
            unmap(&state.pages.backing, move.page, move.alias)
    return status


cdef Status queue_copy(Move* move, Timeline* stream) noexcept nogil:
    if move.page.location == ABSENT:
        return cuda.cuMemsetD8Async(move.address, 0, move.page.size, stream.handle)
    if goes_out(move):
        return cuda.cuMemcpyAsync(move.address, move.alias, move.page.size, stream.handle)
    return cuda.cuMemcpyAsync(move.alias, move.address, move.page.size, stream.handle)


cdef Status finish(State* state, Move* move, bint is_copied, size_t* moved) noexcept nogil:
    """Complete a prepared move, or undo it."""
    cdef Backing* backing = &state.pages.backing
    cdef bint has_alias = move.page.location != ABSENT
    cdef bint is_swapped = goes_out(move) or not has_alias
    cdef Status status = OK
    if is_copied and not is_swapped:
        status = swap(state, move)
    elif is_swapped and not is_copied:
        detach_everywhere(backing, move.page)
        if has_alias:
            reattach(state, move)
    if has_alias:
        unmap(backing, device_page(move), move.alias)
    if is_copied and status == OK:
        commit(state, move)
        moved[0] += move.page.size if move.page.location == ON_DEVICE or has_alias else 0
        if move.other.location == ON_DEVICE:  # now, while the next batch is being copied
            backing.destroy(backing, move.other)
            move.other.location = ABSENT
    return status


cdef Status relocate(State* state, Move* moves, size_t count, size_t* moved) noexcept nogil:
    """Give each page the memory of its `other`, with the same contents, or zeros if it had none."""
    cdef Backing* backing = &state.pages.backing
    cdef Timeline* stream = NULL
    cdef uintptr_t aliases = 0
    cdef size_t index, total = 0
    if not count:
        return OK
    for index in range(count):
        moves[index].alias = total
        total += moves[index].page.size
    cdef Status status = service_stream(backing.device, &stream) or backing.reserve(backing, total, &aliases)
    if status != OK:
        return status
    for index in range(count):
        moves[index].alias += aliases

    # The moves from `copying` to `start` are being copied, and those from `start` to `end` come next.
    cdef size_t copying = 0, start = 0, end = 0
    cdef Status copied, failure
    while copying < start or (status == OK and start < count):
        while status == OK and end < count and moves[end].alias - moves[start].alias < BATCH_SIZE:
            status = prepare(state, &moves[end])
            end += status == OK
        copied = finish_copies(stream)
        status = status or copied
        for index in range(start, end):
            failure = queue_copy(&moves[index], stream)
            moves[index].is_queued = failure == OK
            status = status or failure
        for index in range(copying, start):
            failure = finish(state, &moves[index], moves[index].is_queued and copied == OK, moved)
            status = status or failure
        copying, start = start, end
    backing.unreserve(backing, aliases, total)
    return status


cdef Status drop_pages(State* state, Move* moves, size_t count, size_t* moved) noexcept nogil:
    """Leave the addresses with nothing behind them. Each `other` is absent."""
    cdef Move* move
    cdef Status status
    cdef size_t index
    for index in range(count):
        move = &moves[index]
        status = detach_everywhere(&state.pages.backing, move.page)
        if status != OK:
            reattach(state, move)
            return status
        moved[0] += move.page.size if move.page.location == ON_DEVICE else 0
        commit(state, move)
        set_state(state, move.page, True, True)
    return OK
