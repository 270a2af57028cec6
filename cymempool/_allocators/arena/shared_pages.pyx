"""The driver's part in sharing an arena's pages: exporting them, and mapping them in another process."""

cimport cython
from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.backing cimport ON_DEVICE, RESIDENT, Page
from cymempool._allocators.arena.heap cimport GRANULE
from cymempool._allocators.arena.page_table cimport mapping_at, page_at
from cymempool._allocators.arena.spans cimport pin_span, unpin_span
from cymempool._allocators.arena.state cimport State
from cymempool._base.bits cimport round_down
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport OK, Status
from cymempool._core.backend cimport Backend
from cymempool._driver cimport cuda
from cymempool._driver.device cimport HOST, Scope, device_access, enter_device, leave_device, open_device
from cymempool._driver.loader cimport check
from cymempool._streams.progress cimport Wait, new_wait, wait_until_passed
from cymempool._streams.timeline cimport current_epoch, device_timeline

from cymempool._allocators.arena.arena import Arena
from cymempool._base.errors import Error, UnsupportedError


cdef size_t LONGEST_SEARCH = 1 << 30  # back from an address, for the start of its page


def has_pages(Backend pool):
    """Whether a pool is an arena of a device's own pages."""
    if not isinstance(pool, Arena) or pool._device == HOST:
        return False
    return (<State*>pool._shrinker).pages.backing.from_driver


def classic_handle(device, uintptr_t ptr):
    """The `cuIpcGetMemHandle` of the allocation that holds an address, and the address's offset in it."""
    cdef cuda.CUipcMemHandle handle
    cdef cuda.CUdeviceptr base = 0
    cdef Scope scope
    check(enter_device(open_device(device), &scope))
    cdef Status status = cuda.cuMemGetAddressRange(&base, NULL, ptr) or cuda.cuIpcGetMemHandle(&handle, base)
    leave_device(&scope)
    check(status)
    return (<char*>&handle)[:sizeof(handle)], ptr - base


cdef bint pin(State* state, uintptr_t address, size_t* size) noexcept nogil:
    lock(&state.lock)
    cdef Page* page = page_at(&state.pages, address)
    cdef bint is_usable = page != NULL and page.state == RESIDENT and page.location == ON_DEVICE
    is_usable = is_usable and not page.is_asleep and pin_span(mapping_at(&state.pages, address))
    if is_usable:
        page.pins += 1
        size[0] = page.size
    unlock(&state.lock)
    return is_usable


cdef void unpin(State* state, uintptr_t address) noexcept nogil:
    lock(&state.lock)
    cdef Page* page = page_at(&state.pages, address)
    if page != NULL and page.pins:
        page.pins -= 1
        unpin_span(mapping_at(&state.pages, address))
    unlock(&state.lock)


cdef uintptr_t start_of_page(State* state, uintptr_t ptr) noexcept nogil:
    cdef uintptr_t address = round_down(ptr, GRANULE)
    lock(&state.lock)
    while page_at(&state.pages, address) == NULL and ptr - address < LONGEST_SEARCH:
        address -= GRANULE
    unlock(&state.lock)
    return address


@cython.final
@cython.no_gc
cdef class Pins:
    """Keeps the pages under a live block where they are. They begin at `start`, and have these `sizes`."""

    cdef Backend _arena
    cdef State* _state
    cdef readonly uintptr_t start
    cdef readonly list sizes

    def __cinit__(self, Backend arena, uintptr_t ptr, size_t size):
        cdef size_t page_size = 0
        self.sizes = []
        if not has_pages(arena):
            raise TypeError("only an arena of a device's pages can pin them")
        self._arena, self._state = arena, <State*>arena._shrinker
        if not self._state.pages.backing.properties.requestedHandleTypes:
            raise UnsupportedError(f"device {arena._device} cannot export pages; use install('cuda-slabs')")
        cdef uintptr_t address = start_of_page(self._state, ptr)
        self.start = address
        while address < ptr + size:
            if not pin(self._state, address, &page_size):
                raise Error("the memory is asleep or has overflowed to the host; call cymempool.wake() first")
            self.sizes.append(page_size)
            address += page_size

    def __dealloc__(self):
        cdef uintptr_t address = self.start
        for size in self.sizes or ():
            unpin(self._state, address)
            address += <size_t>size

    def export(self, uintptr_t address):
        """Return a new file descriptor for the one of these pages that starts at an address."""
        cdef int descriptor = -1
        cdef Scope scope
        lock(&self._state.lock)
        cdef Page* page = page_at(&self._state.pages, address)
        cdef cuda.CUmemGenericAllocationHandle handle = page.handle if page != NULL else 0
        unlock(&self._state.lock)
        check(enter_device(self._arena._device, &scope))
        cdef Status status = cuda.cuMemExportToShareableHandle(
            &descriptor, handle, cuda.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0
        )
        leave_device(&scope)
        check(status)
        return descriptor


@cython.final
cdef class Window:
    """`size` addresses at `ptr`, at which another process's pages are mapped end to end, until `close`."""

    cdef int _device
    cdef size_t _size, _mapped
    cdef readonly uintptr_t ptr

    def __cinit__(self, device, size_t size):
        cdef cuda.CUdeviceptr ptr = 0
        cdef Scope scope
        self._device = open_device(device)
        check(enter_device(self._device, &scope))
        cdef Status status = cuda.cuMemAddressReserve(&ptr, size, GRANULE, 0, 0)
        leave_device(&scope)
        check(status)
        self.ptr, self._size = ptr, size

    def append(self, int descriptor, size_t size):
        """Map the next page. The descriptor stays the caller's."""
        cdef Status status
        if size > self._size - self._mapped:
            raise ValueError("the page does not fit in the window")
        with nogil:
            status = map_import(self._device, descriptor, self.ptr + self._mapped, size)
        check(status)
        self._mapped += size

    def close(self, double seconds):
        """Unmap the pages once the device has finished its work. False if that takes over `seconds`."""
        cdef Wait wait = new_wait(seconds)
        cdef Status status = OK
        cdef Scope scope
        if self._mapped and not wait_until_passed(device_timeline(self._device), current_epoch(), &wait):
            return False
        check(enter_device(self._device, &scope))
        with nogil:
            if self._mapped:
                status = cuda.cuMemUnmap(self.ptr, self._mapped)
            if self._size and status == OK:
                status = cuda.cuMemAddressFree(self.ptr, self._size)
        leave_device(&scope)
        self._size = self._mapped = 0
        check(status)
        return True


cdef Status map_import(int device, int descriptor, uintptr_t address, size_t size) noexcept nogil:
    cdef cuda.CUmemGenericAllocationHandle handle = 0
    cdef cuda.CUmemAccessDesc access = device_access(device, True)
    cdef Scope scope
    cdef Status status = enter_device(device, &scope)
    if status != OK:
        return status
    status = cuda.cuMemImportFromShareableHandle(
        &handle, <void*><uintptr_t>descriptor, cuda.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    if status == OK:
        status = cuda.cuMemMap(address, size, 0, handle, 0)
        if status == OK:
            status = cuda.cuMemSetAccess(address, size, &access, 1)
            if status != OK:
                cuda.cuMemUnmap(address, size)
        cuda.cuMemRelease(handle)  # The mapping keeps the page.
    leave_device(&scope)
    return status
