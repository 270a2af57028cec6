"""Frees that look at the pages under a block: to cut it where they change tier, and to age them."""

from cymempool._allocators.arena.heap cimport (
    TIERS,
    FreeSet,
    end_of,
    first_of,
    heap_free,
    idle_set,
    split,
    stock_records,
    unlist,
)
from cymempool._allocators.arena.page_table cimport page_at, page_start
from cymempool._allocators.arena.state cimport StreamList
from cymempool._allocators.arena.stream_lists cimport add_list, all_blocks, find_list_in, put_in_list
from cymempool._base.clock cimport now
from cymempool._base.table cimport table_after
from cymempool._streams.timeline cimport current_epoch, immediate


cdef bint put_back(Region* region, Block* block, Timeline* timeline) noexcept nogil:
    """Free a live block wherever its pages are. False if malloc fails."""
    cdef State* state = region.state
    if state.releases_idle:
        note_use(state, block.address, block.size)
    if not state.asleep and not state.overflowed:
        return put_in_list(region, block, timeline)
    put_in_tiers(region, block, timeline, current_epoch())
    return True


cdef void note_use(State* state, uintptr_t address, size_t size) noexcept nogil:
    """For `release_after`: a block has just been freed."""
    cdef uintptr_t end = address + size
    cdef double time = now()
    cdef uint64_t epoch = current_epoch()
    cdef Page* page
    address = page_start(&state.pages, address)
    while address < end:
        page = page_at(&state.pages, address)
        page.used_at, page.used_in = time, epoch
        address += page.size


cdef void put_in_tiers(Region* region, Block* block, Timeline* timeline, uint64_t epoch) noexcept nogil:
    """Free a live block into the timeline's lists or, given NULL, the idle sets. If malloc fails it leaks."""
    cdef State* state = region.state
    cdef uintptr_t end
    cdef Block* rest
    cdef int tier
    while block != NULL:
        end = page_start(&state.pages, block.address)
        tier = tier_of(state, page_at(&state.pages, end))
        while end < end_of(block) and tier_of(state, page_at(&state.pages, end)) == tier:
            end += page_at(&state.pages, end).size
        if end < end_of(block) and not stock_records(&region.heap):
            return
        rest = split(&region.heap, block, end - block.address) if end < end_of(block) else NULL
        if timeline == NULL:
            heap_free(&region.heap, idle_set(&region.heap, tier), block, 0)
        else:
            put_in_tier(region, block, timeline, epoch, tier)
        block = rest


cdef void put_in_tier(
    Region* region, Block* block, Timeline* timeline, uint64_t epoch, int tier
) noexcept nogil:
    cdef StreamList* freed = find_list_in(region, timeline, tier)
    if freed == NULL:
        freed = add_list(region, timeline, tier)
        if freed == NULL:
            return
    if epoch > freed.newest and timeline != &immediate:
        all_blocks(region, freed)
        freed.newest = epoch
    if tier == NATIVE:
        region.freed += block.size
    heap_free(&region.heap, &freed.blocks, block, freed.newest)


cdef void sort_into_tiers(Region* region) noexcept nogil:
    """After pages have moved: put every free block where it now belongs."""
    cdef Block* loose = NULL
    cdef Block* block
    cdef int tier
    for tier in range(TIERS):
        take_all(idle_set(&region.heap, tier), NULL, &loose)
    cdef StreamList* freed = <StreamList*>table_after(&region.lists, NULL)
    while freed != NULL:
        take_all(all_blocks(region, freed), freed, &loose)
        freed = <StreamList*>table_after(&region.lists, &freed.entry)
    while loose != NULL:
        block, loose = loose, loose.next
        freed = <StreamList*>block.link
        if freed == NULL:
            put_in_tiers(region, block, NULL, 0)
        else:
            freed.swept = 0
            put_in_tiers(region, block, freed.timeline, freed.newest)


cdef void take_all(FreeSet* blocks, StreamList* origin, Block** loose) noexcept nogil:
    cdef Block* block
    cdef int zone
    for zone in range(2):
        block = first_of(blocks, zone, 0)
        while block != NULL:
            unlist(block)
            block.link, block.next, loose[0] = <Block**>origin, loose[0], block
            block = first_of(blocks, zone, 0)
