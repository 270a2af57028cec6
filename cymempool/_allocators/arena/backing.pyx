"""The three kinds of backing: the driver's pages, ordinary host memory, and slabs from another allocator."""

from cpython.ref cimport Py_INCREF
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_NORESERVE,
    MAP_PRIVATE,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    mprotect,
    munmap,
)

from cymempool._allocators.arena.heap cimport GRANULE, UNIT
from cymempool._base.bits cimport round_down, round_up
from cymempool._base.clock cimport now
from cymempool._base.status cimport NO_ADDRESS_SPACE, NO_MEMORY, NO_RECORDS, OK, is_out_of_memory
from cymempool._core.allocate cimport alloc_slow
from cymempool._core.backend cimport MAY_RUN_PYTHON, Allocation, new_request
from cymempool._core.free cimport free_allocation
from cymempool._core.usage cimport OWNER_SLAB
from cymempool._driver.device cimport HOST, MAX_DEVICES, attribute, device_access
from cymempool._driver.loader cimport check, start
from cymempool._streams.timeline cimport immediate

from cymempool._base.errors import UnsupportedError
from cymempool._driver.features import require


cdef str USE_SLABS = "give the Arena an upstream allocator, or use install('cuda-slabs')"

# What a range leaves of `ulimit -v`. The driver crashes if a reservation leaves none for its own records.
cdef size_t SPARE_ADDRESSES = 128 << 20


cdef int open_backing(Backing* backing, int device, bint pinned, Backend upstream) except -1:
    """Set up a backing whose memory is all zeros."""
    backing.device = device
    backing.location = ON_HOST if device == HOST else ON_DEVICE
    backing.map, backing.grant, backing.unmap = map_nothing, grant_nothing, unmap_nothing
    backing.create, backing.destroy, backing.abandon = create_nothing, destroy_nothing, destroy_nothing
    if upstream is not None:
        Py_INCREF(upstream)
        backing.upstream = <void*>upstream
        backing.create, backing.destroy, backing.abandon = allocate_slab, free_slab, abandon_slab
    elif device == HOST and not pinned:
        backing.reserve, backing.unreserve = reserve_on_host, unreserve_on_host
        backing.grant, backing.unmap = grant_on_host, discard_on_host
    else:
        backing.from_driver = True
        backing.reserve, backing.unreserve = reserve_in_driver, unreserve_in_driver
        backing.create, backing.destroy, backing.abandon = create_in_driver, release_handle, release_handle
        backing.map, backing.grant, backing.unmap = map_in_driver, grant_in_driver, unmap_in_driver
        choose_properties(backing, device, pinned)
    return 0


cdef Page* new_page(size_t size, Location location) noexcept nogil:
    """The record of a page that has no memory yet, or NULL."""
    cdef Page* page = <Page*>calloc(1, sizeof(Page))
    if page != NULL:
        page.size, page.location, page.state = size, location, IN_TRANSIT
        page.used_at = now()
    return page


cdef Status create_nothing(Backing* _backing, Page* _page, Request* _request, uintptr_t* _at) noexcept nogil:
    return OK


cdef Status map_nothing(Backing* _backing, Page* _page, uintptr_t _address) noexcept nogil:
    return OK


cdef Status grant_nothing(Backing* _backing, uintptr_t _address, size_t _size) noexcept nogil:
    return OK


cdef Status unmap_nothing(Backing* _backing, Page* _page, uintptr_t _address) noexcept nogil:
    return OK


cdef void destroy_nothing(Backing* _backing, Page* _page) noexcept nogil:
    pass


# Ordinary host memory.

cdef Status reserve_on_host(Backing* _backing, size_t size, uintptr_t* base) noexcept nogil:
    # With MAP_NORESERVE, pages count against the machine only once they are touched.
    cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
    cdef void* loose = mmap(NULL, size + SPARE_ADDRESSES, PROT_NONE, flags, -1, 0)
    if loose == MAP_FAILED:
        return NO_ADDRESS_SPACE
    base[0] = round_up(<uintptr_t>loose + 1, GRANULE)
    munmap(loose, base[0] - <uintptr_t>loose)
    munmap(<void*>(base[0] + size), <uintptr_t>loose + SPARE_ADDRESSES - base[0])
    return OK


cdef void unreserve_on_host(Backing* _backing, uintptr_t base, size_t size) noexcept nogil:
    munmap(<void*>base, size)


cdef Status grant_on_host(Backing* _backing, uintptr_t address, size_t size) noexcept nogil:
    return NO_MEMORY if mprotect(<void*>address, size, PROT_READ | PROT_WRITE) else OK


cdef Status discard_on_host(Backing* _backing, Page* page, uintptr_t address) noexcept nogil:
    """The protection stays: each change of it would split a mapping, and a process may have only 65,530."""
    discard_granules(address, page.size)
    return OK


cdef void discard_granules(uintptr_t address, size_t size) noexcept nogil:
    """Give the kernel the whole granules among these addresses. It fails only if the program locked them."""
    cdef uintptr_t first = round_up(address, GRANULE), end = round_down(address + size, GRANULE)
    if first < end:
        madvise(<void*>first, end - first, MADV_DONTNEED)


# Slabs.

cdef Status allocate_slab(Backing* backing, Page* page, Request* asking, uintptr_t* address) noexcept nogil:
    """Any waiting is left to the arena's own request."""
    cdef Allocation* slab = <Allocation*>malloc(sizeof(Allocation))
    if slab == NULL:
        return NO_RECORDS
    cdef int rights = asking.rights & MAY_RUN_PYTHON
    cdef Request request = new_request(page.size, UNIT, &immediate, OWNER_SLAB, rights)
    request.in_capture = asking.in_capture
    cdef Status status = alloc_slow(<Backend>backing.upstream, &request, slab)
    if status != OK:
        asking.pending |= request.pending
        free(slab)
        return NO_MEMORY if is_out_of_memory(status) else status
    page.handle, address[0] = <uintptr_t>slab, slab.ptr
    return OK


cdef void free_slab(Backing* backing, Page* page) noexcept nogil:
    free_allocation(<Backend>backing.upstream, <Allocation*>page.handle, False)
    free(<void*>page.handle)


cdef void abandon_slab(Backing* _backing, Page* page) noexcept nogil:
    free(<void*>page.handle)


# The driver's pages, on a device or pinned on the host.

cdef cuda.CUmemAllocationProp on_nearest_host_node(int device) except *:
    cdef cuda.CUmemAllocationProp properties
    memset(&properties, 0, sizeof(properties))
    properties.type = cuda.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CU_MEM_LOCATION_TYPE_HOST_NUMA
    properties.location.id = max(attribute(device, cuda.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID), 0)
    return properties


cdef int choose_properties(Backing* backing, int device, bint pinned) except -1:
    cdef int count = min(start(), MAX_DEVICES)
    cdef int mapper = max(device, 0)
    if not attribute(mapper, cuda.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
        raise UnsupportedError(
            f"device {mapper} has no virtual memory management; {USE_SLABS}"
        )
    cdef cuda.CUmemAllocationProp* properties = &backing.properties
    properties.type = cuda.CU_MEM_ALLOCATION_TYPE_PINNED
    if pinned:
        require("pinned-arena", "a pinned Arena")
        properties[0] = on_nearest_host_node(mapper)
        backing.accessors = ~<uint64_t>0 >> (MAX_DEVICES - count)
    else:
        properties.location.type = cuda.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device
        backing.accessors = <uint64_t>1 << device
        # What network libraries need in order to register the backing. It costs nothing.
        if attribute(device, cuda.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED):
            properties.allocFlags.gpuDirectRDMACapable = 1
        if attribute(device, cuda.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED):
            properties.requestedHandleTypes = cuda.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    cdef size_t granularity = 0
    check(cuda.cuMemGetAllocationGranularity(&granularity, properties, cuda.CU_MEM_ALLOC_GRANULARITY_MINIMUM))
    if GRANULE % granularity:
        raise UnsupportedError(
            f"the driver maps {granularity} bytes at a time, not 2 MiB; {USE_SLABS}"
        )
    return 0


cdef Status reserve_in_driver(Backing* backing, size_t size, uintptr_t* base) noexcept nogil:
    cdef cuda.CUdeviceptr reserved = 0
    if reserve_on_host(backing, size, base) != OK:  # This only finds out whether there is room to spare.
        return NO_ADDRESS_SPACE
    unreserve_on_host(backing, base[0], size)
    cdef Status status = cuda.cuMemAddressReserve(&reserved, size, GRANULE, 0, 0)
    base[0] = reserved
    return NO_ADDRESS_SPACE if cuda.result_of(status) == cuda.CUDA_ERROR_OUT_OF_MEMORY else status


cdef void unreserve_in_driver(Backing* _backing, uintptr_t base, size_t size) noexcept nogil:
    cdef int _
    for _ in range(ATTEMPTS):
        if cuda.cuMemAddressFree(base, size) == OK:
            break


cdef Status create_in_driver(Backing* backing, Page* page, Request* _request, uintptr_t* _at) noexcept nogil:
    cdef cuda.CUmemGenericAllocationHandle handle = 0
    cdef Status status = cuda.cuMemCreate(&handle, page.size, &backing.properties, 0)
    page.handle = handle
    return status


cdef Status map_in_driver(Backing* _backing, Page* page, uintptr_t address) noexcept nogil:
    return cuda.cuMemMap(address, page.size, 0, page.handle, 0)


cdef Status grant_in_driver(Backing* backing, uintptr_t address, size_t size) noexcept nogil:
    cdef cuda.CUmemAccessDesc[MAX_DEVICES + 1] accesses
    cdef size_t count = 0
    cdef int device
    for device in range(MAX_DEVICES):
        if backing.accessors >> device & 1:
            accesses[count] = device_access(device, True)
            count += 1
    if backing.device == HOST:
        accesses[count].location = backing.properties.location
        accesses[count].flags = cuda.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        count += 1
    return cuda.cuMemSetAccess(address, size, accesses, count)


cdef Status unmap_in_driver(Backing* _backing, Page* page, uintptr_t address) noexcept nogil:
    """cuMemUnmap does not wait for running work: the caller has proved the page idle."""
    return cuda.cuMemUnmap(address, page.size)


cdef void release_handle(Backing* _backing, Page* page) noexcept nogil:
    """The memory lasts until its last mapping is gone."""
    cdef int _
    for _ in range(ATTEMPTS):
        if page.location == ABSENT or cuda.cuMemRelease(page.handle) == OK:
            break
