"""A shareable pool and its buffers, in other processes.

The driver needs every importer's free to finish before the exporter's. So each pickled buffer carries a
lease (see `leases`), and the exporter's free is deferred until all of the buffer's leases have ended.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uintptr_t
from libc.string cimport memcpy, memset
from posix.unistd cimport close

from cymempool._allocators.mempool cimport MemPool, owner_of
from cymempool._base.atomic cimport fetch_add, store
from cymempool._base.status cimport CALLBACK_FAILED, OK, Status
from cymempool._core.buffer cimport Buffer, new_buffer
from cymempool._core.contract cimport Grant, Request, Use
from cymempool._core.deferred cimport drain
from cymempool._core.uses cimport add_use, drop_use, new_use
from cymempool._driver cimport cuda
from cymempool._driver.capture cimport graphs_gone, is_in_a_capture
from cymempool._driver.device cimport HOST, Scope, attribute, enter_device, leave_device, open_device
from cymempool._driver.event cimport record_event
from cymempool._driver.failure cimport check
from cymempool._driver.identity cimport service_stream
from cymempool._driver.loader cimport start
from cymempool._driver.timeline cimport (
    GRAPH,
    Timeline,
    hold,
    let_go,
    new_timeline,
    synchronize,
    usable_handle,
)

import os
import threading
import weakref

from cymempool._allocators import leases
from cymempool._base.errors import ClosedError, Error, NoDeviceError, UnsupportedError

cdef object exported = weakref.WeakValueDictionary()  # by `_share_id`
cdef object imported = weakref.WeakValueDictionary()
cdef object importing = threading.RLock()             # of `imported`, and of each pool's `_mappings`
cdef set leased = set()                               # every Mapping: keeps its pool from the collector


@cython.final
@cython.internal
cdef class Hold:
    """Defers a buffer's free until this is called. To the free it looks like a live graph."""

    cdef Timeline* timeline
    cdef object pool  # never garbage meanwhile: the collector would take it out of `exported`

    def __cinit__(self, Buffer buffer):
        self.pool = buffer._allocator
        self.timeline = new_timeline(GRAPH, buffer._allocator._device, NULL, 0)
        cdef Use* use = NULL if self.timeline == NULL else new_use(hold(self.timeline), NULL)
        if use == NULL:
            raise MemoryError()
        cdef bint added
        with cython.critical_section(buffer):
            added = buffer._allocation.ptr != 0 and add_use(&buffer._allocation, use)
        if not added:
            drop_use(use)
            raise ClosedError("cannot pickle a closed buffer")

    def __call__(self):
        """End the hold."""
        store(&self.timeline.passed, UINT64_MAX)
        fetch_add(&graphs_gone, 1)

    def __dealloc__(self):
        if self.timeline != NULL:
            let_go(self.timeline)


@cython.final
@cython.internal
cdef class Mapping:
    """An imported allocation. The driver maps it once, however often it is received."""

    cdef MemPool pool
    cdef bytes ticket    # the driver's export data
    cdef uintptr_t base  # before any padding for alignment
    cdef uintptr_t home  # the base in the exporter
    cdef int lease
    cdef int holders


@cython.final
@cython.no_gc_clear
cdef class ImportedPool(MemPool):
    """Another process's pool. It holds the buffers that were received from it, and cannot allocate.

    Buffers that come back to their exporter are held by one of these too, which maps nothing.
    """

    cdef dict _mappings  # by `home`, which the exporter cannot reuse while the lease lasts
    cdef dict _received  # the same, by the buffers' address
    cdef int _file       # the pool's descriptor, for passing it on; -1 in the exporter
    cdef uintptr_t _arriving

    def __init__(self):
        raise TypeError("an imported pool comes from unpickling a MemPool")

    def __cinit__(self):
        self._file = -1
        self._mappings = {}
        self._received = {}
        self._needs_python = True

    cdef void _teardown(self) noexcept:
        if self._file >= 0:
            close(self._file)
        MemPool._teardown(self)

    def detach(self):
        """An imported pool keeps its handle, which its buffers need."""
        raise UnsupportedError("an imported pool cannot be detached")

    cdef Status _allocate(self, Request* request, Grant* grant) noexcept nogil:
        return CALLBACK_FAILED

    cdef int _raise(self, Status status) except -1:
        if status == CALLBACK_FAILED:
            raise UnsupportedError("an imported pool cannot allocate; allocate in the process that made it")
        return MemPool._raise(self, status)

    cdef Status _trim(self, size_t keep) noexcept nogil:
        return OK

    cdef Status _reset_peak_reserved(self) noexcept nogil:
        return OK

    cdef size_t _reserved(self) noexcept nogil:
        return 0

    cdef size_t _peak_reserved(self) noexcept nogil:
        return 0

    cdef bint _adopt(self, uintptr_t ptr, size_t size) except -1:
        return ptr == self._arriving

    cdef Status _deallocate(self, uintptr_t cookie, size_t size, Timeline* timeline) noexcept nogil:
        with gil:
            self._release_after(cookie, timeline)
        return OK

    cdef void _release_after(self, uintptr_t ptr, Timeline* timeline) noexcept:
        leases.after(record_event(timeline.device, usable_handle(timeline)), self._release, ptr)

    def _release(self, ptr):
        """Give up one hold on an idle mapping. The lease ends only once the last one's free is done."""
        cdef Mapping mapping
        with importing:
            mapping = self._received[ptr]
            mapping.holders -= 1
            if mapping.holders:
                return
            del self._received[ptr], self._mappings[mapping.home]
            if self._owner is None:
                check(unmap(self._pool.context_device, mapping.base))
            leased.remove(mapping)
            os.close(mapping.lease)

    cdef Buffer _receive(self, bytes ticket, uintptr_t home, size_t offset, size_t size, int lease):
        """Takes over the lease, unless it fails."""
        cdef Mapping mapping
        with importing:
            mapping = self._mappings.get(home)
            if mapping is None:
                mapping = Mapping()
                mapping.pool, mapping.ticket, mapping.home, mapping.lease = self, ticket, home, lease
                mapping.base = home if self._owner is not None else self._map(ticket)
                self._mappings[home] = self._received[mapping.base + offset] = mapping
                leased.add(mapping)
            else:
                os.close(lease)  # the first one does for both
            mapping.holders += 1
            self._arriving = mapping.base + offset
            try:
                return self.adopt(self._arriving, size)
            finally:
                self._arriving = 0

    cdef uintptr_t _map(self, bytes ticket) except 0:
        cdef cuda.CUmemPoolPtrExportData data
        cdef cuda.CUdeviceptr base = 0
        cdef Scope scope
        cdef Status status
        memcpy(&data, <char*>ticket, min(<size_t>len(ticket), sizeof(data)))
        cdef cuda.CUmemoryPool handle = self._enter(&scope)
        with nogil:
            status = cuda.cuMemPoolImportPointer(&base, handle, &data)
        leave_device(&scope)
        check(status)
        return base


def reduce_pool(MemPool pool):
    """`MemPool.__reduce__`."""
    return _open_pool, describe(pool)


def reduce_buffer(MemPool pool, Buffer buffer):
    """`Buffer.__reduce__`. It waits for the buffer's stream, so that what arrives can be used at once."""
    cdef uintptr_t ptr = buffer._allocation.ptr
    cdef uintptr_t base = buffer._allocation.cookie
    cdef Mapping mapping
    check(cuda.refusal())
    if ptr == 0:
        return _open_buffer, (describe(pool), None)
    pool._live_handle()
    if type(pool) is ImportedPool:
        wait_for(buffer)
        with importing:
            mapping = (<ImportedPool>pool)._received[ptr]
            place = mapping.ticket, mapping.home, ptr - mapping.base
            return _open_buffer, (describe(pool), leases.send(mapping.lease), *place, buffer.size)

    cdef Hold held = Hold(buffer)
    try:
        wait_for(buffer)
        description = describe(pool)  # the driver exports no pointer before its pool
        ticket = export(pool, base)
        lease = leases.begin(held)
    except BaseException:
        held()
        raise
    try:
        return _open_buffer, (description, leases.send(lease), ticket, base, ptr - base, buffer.size)
    finally:
        os.close(lease)


def _open_pool(share_id, address, memory_type, parcel):
    file = leases.receive(parcel)
    try:
        with importing:
            pool = exported.get(share_id) or imported.get(share_id)
            if pool is None:
                pool = imported[share_id] = import_pool(share_id, address, memory_type, file)
            return pool
    finally:
        os.close(file)


def _open_buffer(tuple description, parcel, ticket=None, home=0, offset=0, size=0):
    cdef MemPool pool
    if parcel is None:
        pool = _open_pool(*description)
        return new_buffer(pool, pool._default_stream)
    lease = leases.receive(parcel)
    try:
        pool = _open_pool(*description)
        if type(pool) is not ImportedPool:
            pool = view_of(pool)
        drain(pool, True)  # an importer may never allocate, and its own deferred frees hold leases
        return (<ImportedPool>pool)._receive(ticket, home, offset, size, lease)
    except BaseException:
        os.close(lease)
        raise


def _after_fork():
    """A forked child can neither use the memory nor free it, so its copies of the leases end at once."""
    global importing
    importing = threading.RLock()  # another thread may have held it
    while leased:
        close((<Mapping>leased.pop()).lease)


os.register_at_fork(after_in_child=_after_fork)


cdef tuple describe(MemPool pool):
    """The arguments of `_open_pool`."""
    address = None if pool._device == HOST else pci_address(pool._device)
    if type(pool) is ImportedPool and pool._owner is None:
        return pool._share_id, address, pool._memory_type, leases.send((<ImportedPool>pool)._file)
    cdef int descriptor = -1
    cdef Scope scope
    cdef cuda.CUmemoryPool handle = pool._enter(&scope)
    cdef Status status = cuda.cuMemPoolExportToShareableHandle(
        &descriptor, handle, cuda.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0
    )
    leave_device(&scope)
    check(status)
    try:
        exported[pool._share_id] = owner_of(handle)
        return pool._share_id, address, pool._memory_type, leases.send(descriptor)
    finally:
        os.close(descriptor)


cdef int wait_for(Buffer buffer) except -1:
    if is_in_a_capture(buffer._stream.timeline):
        raise Error("cannot share a buffer while its stream is capturing; end the capture first")
    cdef Timeline* timeline = hold(buffer._stream.timeline if buffer._closed else buffer._allocation.timeline)
    cdef Status status = synchronize(timeline)
    let_go(timeline)
    return check(status)


cdef bytes export(MemPool pool, uintptr_t base):
    cdef cuda.CUmemPoolPtrExportData data
    cdef Scope scope
    memset(&data, 0, sizeof(data))
    pool._enter(&scope)
    cdef Status status = cuda.cuMemPoolExportPointer(&data, base)
    leave_device(&scope)
    check(status)
    return (<char*>&data)[:sizeof(data)]


cdef tuple pci_address(int device):
    """Names a device in every process, whatever their CUDA_VISIBLE_DEVICES."""
    return (
        attribute(device, cuda.CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
        attribute(device, cuda.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
        attribute(device, cuda.CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID),
    )


cdef int device_at(address) except -2:
    if address is None:
        return HOST
    for device in range(start()):
        if pci_address(device) == address:
            return device
    raise NoDeviceError("this process cannot see the shared pool's device; check CUDA_VISIBLE_DEVICES")


cdef ImportedPool import_pool(share_id, address, str memory_type, size_t file):
    cdef int device = device_at(address)
    cdef cuda.CUmemoryPool handle = NULL
    cdef Scope scope
    cdef Status status
    cdef ImportedPool pool = ImportedPool.__new__(ImportedPool)
    check(enter_device(open_device(None if device == HOST else device), &scope))
    with nogil:
        status = cuda.cuMemPoolImportFromShareableHandle(
            &handle, <void*>file, cuda.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0
        )
    leave_device(&scope)
    check(status)
    pool._own(device, memory_type, handle)
    pool._share_id, pool._file = share_id, os.dup(file)
    pool._open_to_devices()
    return pool


cdef ImportedPool view_of(MemPool owner):
    cdef ImportedPool pool = ImportedPool.__new__(ImportedPool)
    pool._view(owner)
    pool._share_id = owner._share_id
    return pool


cdef Status unmap(int device, uintptr_t base) noexcept nogil:
    cdef Timeline* service = NULL
    cdef Scope scope
    cdef Status status = service_stream(device, &service) or enter_device(device, &scope)
    if status == OK:
        status = cuda.cuMemFreeAsync(base, service.handle) or synchronize(service)
        leave_device(&scope)
    return status
