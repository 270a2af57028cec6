"""Mapping and unmapping an arena's pages. All but the lookups is done outside the arena's lock."""

from libc.stdio cimport fprintf, stderr
from libc.stdlib cimport calloc, free, malloc

from cymempool._allocators.arena.backing cimport IN_TRANSIT, ON_HOST, RESIDENT, new_page
from cymempool._allocators.arena.heap cimport GRANULE
from cymempool._allocators.arena.host_pages cimport (
    create_host_page,
    make_room_on_host,
    reuse_host_page,
    shelve_host_page,
)
from cymempool._base.atomic cimport fetch_add, load, store
from cymempool._base.bits cimport round_down, round_up
from cymempool._base.compiler cimport ensure
from cymempool._base.gil cimport drop_gil, retake_gil
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport NO_ADDRESS_SPACE, NO_HOST_MEMORY, NO_MEMORY, NO_RECORDS, OK
from cymempool._base.table cimport table_after, table_find, table_insert, table_remove
from cymempool._driver cimport cuda
from cymempool._driver.device cimport device_access, enter_device, leave_device


# A first range is a fraction of what is left of a budget for the whole process, which has 128 TiB. So a few
# arenas get room to spare, and thousands still fit.
cdef size_t ADDRESS_BUDGET = <size_t>32 << 40
cdef size_t BUDGET_FRACTION = 128
cdef size_t SMALLEST_FIRST_RANGE = 256 << 20
cdef size_t LARGEST_FIRST_RANGE = <size_t>96 << 30

cdef uint64_t addresses_reserved = 0  # atomic, by all arenas


cdef Mapping* mapping_at(PageTable* pages, uintptr_t address) noexcept nogil:
    return <Mapping*>table_find(&pages.mappings, address)


cdef Page* page_at(PageTable* pages, uintptr_t address) noexcept nogil:
    """The page that starts at an address, or NULL."""
    cdef Mapping* mapping = mapping_at(pages, address)
    return mapping.page if mapping != NULL else NULL


cdef uintptr_t page_start(PageTable* pages, uintptr_t address) noexcept nogil:
    """Where the page starts that holds an address. It is not for slabs."""
    address = round_down(address, GRANULE)
    while page_at(pages, address) == NULL:
        address -= GRANULE
    return address


cdef size_t first_range_size() noexcept nogil:
    cdef size_t left = ADDRESS_BUDGET - min(<size_t>load(&addresses_reserved), ADDRESS_BUDGET)
    return min(max(round_down(left // BUDGET_FRACTION, GRANULE), SMALLEST_FIRST_RANGE), LARGEST_FIRST_RANGE)


cdef Status reserve_range(PageTable* pages, size_t wanted, size_t least, Range** made) noexcept nogil:
    """Reserve `wanted` addresses or, where the process is short of them, as few as `least`."""
    cdef Range* fresh = <Range*>malloc(sizeof(Range))
    if fresh == NULL:
        return NO_RECORDS
    fresh.size, fresh.region = wanted, NULL
    cdef Status status = pages.backing.reserve(&pages.backing, fresh.size, &fresh.base)
    while status == NO_ADDRESS_SPACE and fresh.size > least:
        fresh.size = max(round_up(fresh.size // 4, GRANULE), least)
        status = pages.backing.reserve(&pages.backing, fresh.size, &fresh.base)
    if status != OK:
        free(fresh)
        return status
    fetch_add(&addresses_reserved, fresh.size)
    lock(pages.lock)
    fresh.next = pages.ranges
    pages.ranges = made[0] = fresh
    unlock(pages.lock)
    return OK


cdef void release_range(PageTable* pages, Range* emptied) noexcept nogil:
    cdef Range** link = &pages.ranges
    lock(pages.lock)
    while link[0] != emptied:
        link = &link[0].next
    link[0] = emptied.next
    unlock(pages.lock)
    if emptied.size:
        pages.backing.unreserve(&pages.backing, emptied.base, emptied.size)
        fetch_add(&addresses_reserved, -<long>emptied.size)
    free(emptied)


cdef Status begin_change(PageTable* pages, Change* change) noexcept nogil:
    """It does nothing for slabs, whose upstream may run Python."""
    cdef Status status = OK
    if pages.backing.from_driver:
        status = enter_device(pages.backing.device, &change.scope)
    if status == OK and pages.backing.upstream == NULL:
        change.dropped_gil = drop_gil()
        lock(&pages.driver_lock)
    return status


cdef Status end_change(PageTable* pages, Change* change, Status status) noexcept nogil:
    if pages.backing.upstream == NULL:
        unlock(&pages.driver_lock)
        retake_gil(change.dropped_gil)
    if pages.backing.from_driver:
        leave_device(&change.scope)
    return NO_MEMORY if cuda.result_of(status) == cuda.CUDA_ERROR_OUT_OF_MEMORY else status


cdef Status add_mapping(PageTable* pages, Page* page, uintptr_t address, void* span) noexcept nogil:
    """Map a new page at its home, or one that has a home in a span. The caller grants access."""
    cdef Mapping* mapping = <Mapping*>calloc(1, sizeof(Mapping))
    cdef Status status = NO_RECORDS if mapping == NULL else pages.backing.map(&pages.backing, page, address)
    if status != OK:
        free(mapping)
        return status
    mapping.entry.key, mapping.page, mapping.span, mapping.handle = address, page, span, page.handle
    lock(pages.lock)
    ensure(page_at(pages, address) == NULL, "an address has one page")
    table_insert(&pages.mappings, &mapping.entry)
    mapping.next = <Mapping*>page.mappings
    page.mappings = mapping
    if span == NULL:
        page.state = RESIDENT
    unlock(pages.lock)
    return OK


cdef Status remove_mapping(PageTable* pages, uintptr_t address) noexcept nogil:
    """The caller has proved that no work uses the address. A page loses its home last, and is destroyed."""
    lock(pages.lock)
    cdef Mapping* mapping = mapping_at(pages, address)
    ensure(mapping != NULL, "only a mapped page is unmapped")
    cdef Page* page = mapping.page
    cdef bint is_home = mapping.span == NULL
    ensure(not is_home or page.mappings == mapping, "a page leaves every span before its home")
    if is_home:
        page.state = IN_TRANSIT
    unlock(pages.lock)
    cdef Status status = OK if mapping.is_detached else pages.backing.unmap(&pages.backing, page, address)
    lock(pages.lock)
    if is_home:
        page.state = RESIDENT
    if status == OK:
        table_remove(&pages.mappings, &mapping.entry)
        forget_mapping(mapping)
    unlock(pages.lock)
    if status == OK and is_home:
        ensure(page.pins == 0, "a pinned page is not destroyed")
        discard_page(pages, page)
    return status


cdef void forget_mapping(Mapping* mapping) noexcept nogil:
    cdef Mapping** link = <Mapping**>&mapping.page.mappings
    while link[0] != mapping:
        link = &link[0].next
    link[0] = mapping.next
    free(mapping)


cdef void discard_page(PageTable* pages, Page* page) noexcept nogil:
    if page.location == ON_HOST and pages.backing.location != ON_HOST:
        page.is_asleep = page.is_detached = False
        shelve_host_page(&pages.host, page, False)
    else:
        pages.backing.destroy(&pages.backing, page)
        free(page)


cdef Status add_page(PageTable* pages, Request* request, uintptr_t* address, size_t size) noexcept nogil:
    cdef Page* page = new_page(size, pages.backing.location)
    if page == NULL:
        return NO_RECORDS
    cdef Status status = pages.backing.create(&pages.backing, page, request, address)
    if status == OK:
        status = add_mapping(pages, page, address[0], NULL)
        if status != OK:
            pages.backing.destroy(&pages.backing, page)
    if status != OK:
        free(page)
    return status


cdef Status add_pages(
    PageTable* pages, Request* request, uintptr_t* address, size_t size, size_t page_size
) noexcept nogil:
    cdef size_t done = min(page_size, size)
    cdef uintptr_t following
    cdef Status status = add_page(pages, request, address, done)
    if status != OK:
        return status
    while status == OK and done < size:
        following = address[0] + done
        status = add_page(pages, request, &following, min(page_size, size - done))
        if status == OK:
            done += min(page_size, size - done)
    status = status or pages.backing.grant(&pages.backing, address[0], size)
    following = address[0]
    while status != OK and following < address[0] + done:
        remove_mapping(pages, following)
        following += page_size
    return status


cdef Status map_pages(
    PageTable* pages, Request* request, uintptr_t* address, size_t size, size_t page_size
) noexcept nogil:
    """Back unmapped addresses with new pages of `page_size`, and a smaller last one. All or nothing.

    A slab is one page, and its address is written to `address`.
    """
    if not pages.backing.from_driver:
        return add_pages(pages, request, address, size, page_size)
    cdef Change change
    cdef Status status = begin_change(pages, &change)
    if status != OK:
        return status
    status = add_pages(pages, request, address, size, page_size)
    if not pages.has_mapped:
        if status > OK and cuda.result_of(status) != cuda.CUDA_ERROR_OUT_OF_MEMORY:
            status = add_pages_without_rdma(pages, request, address, size, page_size, status)
        pages.has_mapped = status == OK
    return end_change(pages, &change, status)


cdef Status add_pages_without_rdma(
    PageTable* pages, Request* request, uintptr_t* address, size_t size, size_t page_size, Status failure
) noexcept nogil:
    """Some drivers, as under WSL 2, report support for `gpuDirectRDMACapable` and then reject such pages."""
    if not pages.backing.properties.allocFlags.gpuDirectRDMACapable:
        return failure
    cdef Status status = add_pages(pages, request, address, size, page_size)
    if status != failure:  # It was not the flag.
        return status
    pages.backing.properties.allocFlags.gpuDirectRDMACapable = 0
    status = add_pages(pages, request, address, size, page_size)
    if status != OK:
        pages.backing.properties.allocFlags.gpuDirectRDMACapable = 1
        return status
    fprintf(
        stderr,  # There may be no GIL to warn with.
        "cymempool: %s rejected pages for GPUDirect RDMA on device %d, so this arena goes without it\n",
        cuda.call_of(failure),
        pages.backing.device,
    )
    return OK


cdef Status map_host_pages(PageTable* pages, uintptr_t address, size_t size) noexcept nogil:
    """Back unmapped addresses of a device with host pages, of a granule each. All or nothing."""
    cdef Change change
    cdef Status status = begin_change(pages, &change)
    if status != OK:
        return status
    cdef bint has_room = False
    cdef size_t done = 0
    cdef Page* page
    while status == OK and done < size:
        page = reuse_host_page(&pages.host, GRANULE)
        if page == NULL:
            has_room = has_room or make_room_on_host(&pages.host, size - done)
            status = create_host_page(&pages.host, GRANULE, &page) if has_room else NO_HOST_MEMORY
        if status == OK:
            page.has_overflowed = True
            status = add_mapping(pages, page, address + done, NULL)
        if status == OK:
            done += GRANULE
        elif page != NULL:
            discard_page(pages, page)
    status = status or pages.backing.grant(&pages.backing, address, size)
    while status != OK and done:
        done -= GRANULE
        remove_mapping(pages, address + done)
    return end_change(pages, &change, status)


cdef Status set_access(PageTable* pages, int device, bint allowed) noexcept nogil:
    """Let a device reach every one of the driver's pages, now and later, or stop it. All or nothing."""
    cdef uint64_t* accessors = &pages.backing.accessors
    cdef Change change
    cdef Status status = begin_change(pages, &change)
    if status != OK:
        return status
    if <bint>(accessors[0] >> device & 1) != allowed:
        status = set_access_to_mapped(pages, device, allowed)
        if status == OK:
            store(accessors, accessors[0] ^ <uint64_t>1 << device)
        else:
            set_access_to_mapped(pages, device, not allowed)
    end_change(pages, &change, status)
    return status


cdef Status set_access_to_mapped(PageTable* pages, int device, bint allowed) noexcept nogil:
    """Under the driver's lock, which keeps the table as it is."""
    cdef cuda.CUmemAccessDesc access = device_access(device, allowed)
    cdef Entry* entry = table_after(&pages.mappings, NULL)
    cdef Status status = OK
    while entry != NULL and status == OK:
        if not (<Mapping*>entry).is_detached:
            status = cuda.cuMemSetAccess(entry.key, (<Mapping*>entry).page.size, &access, 1)
        entry = table_after(&pages.mappings, entry)
    return status


cdef void destroy_page_table(PageTable* pages) noexcept nogil:
    """Pages that are still mapped stay so, and their ranges stay reserved: they hold raw allocations."""
    cdef Entry* entry = table_after(&pages.mappings, NULL)
    cdef Mapping* mapping
    cdef Page* page
    cdef Range* each
    while entry != NULL:
        mapping, entry = <Mapping*>entry, table_after(&pages.mappings, entry)
        each = pages.ranges
        while each != NULL:
            if mapping.entry.key - each.base < each.size:
                each.size = 0
            each = each.next
        page = mapping.page
        forget_mapping(mapping)
        if page.mappings == NULL:
            pages.backing.abandon(&pages.backing, page)
            free(page)
    free(pages.mappings.buckets)
    while pages.ranges != NULL:
        release_range(pages, pages.ranges)
