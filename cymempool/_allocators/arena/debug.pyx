"""The debug arena: guard bytes, poison and call sites.

Its blocks are idle when allocated and when freed, so it can fill and read them out of stream order.
"""

from libc.stdint cimport uint8_t
from libc.stdio cimport fprintf, stderr
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset, strdup

from cymempool._allocators.arena.grow cimport arena_alloc_slow
from cymempool._allocators.arena.heap cimport UNIT, heap_free
from cymempool._allocators.arena.overflow cimport alloc_overflowing
from cymempool._allocators.arena.state cimport wait_for_moves
from cymempool._allocators.arena.tiers cimport note_use, put_in_tiers
from cymempool._base.bits cimport round_up
from cymempool._base.gil cimport holds_gil
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport NO_RECORDS, OK
from cymempool._core.backend cimport Counters
from cymempool._driver cimport cuda
from cymempool._driver.device cimport HOST, Scope, enter_device, leave_device
from cymempool._streams.fence cimport synchronize
from cymempool._streams.lookup cimport service_stream
from cymempool._streams.timeline cimport Timeline

import os
import sys


cdef enum:
    GUARD = 256         # bytes on each side; behind, the rounding adds to them
    GUARD_BYTE = 0xFD
    POISON_BYTE = 0xFF  # NaN in every floating-point type

cdef str PACKAGE_FOLDER = os.path.dirname(sys.modules["cymempool"].__file__) + os.sep


cdef void begin_debug(DebugState* debug, State* state, int device) noexcept nogil:
    debug.state = state
    debug.device = device
    debug.live.previous = debug.live.next = &debug.live
    debug.overrun.previous = debug.overrun.next = &debug.overrun


cdef void end_debug(DebugState* debug) noexcept nogil:
    while debug.live.next != &debug.live:
        discard(debug.live.next)
    while debug.overrun.next != &debug.overrun:
        discard(debug.overrun.next)


cdef void link(Guarded* ring, Guarded* guarded) noexcept nogil:
    guarded.previous = ring.previous
    guarded.next = ring
    ring.previous.next = guarded
    ring.previous = guarded


cdef void unlink(Guarded* guarded) noexcept nogil:
    guarded.previous.next = guarded.next
    guarded.next.previous = guarded.previous
    guarded.previous = guarded.next = guarded


cdef void discard(Guarded* guarded) noexcept nogil:
    unlink(guarded)
    free(guarded.site)
    free(guarded)


cdef inline size_t back_guard(size_t size) noexcept nogil:
    return round_up(size, UNIT) - size + GUARD


cdef Status allocate_guarded(
    DebugState* debug, Region* region, Request* request, BackendBlock* block
) noexcept nogil:
    cdef Guarded* guarded = <Guarded*>calloc(1, sizeof(Guarded))
    if guarded == NULL:
        return NO_RECORDS
    guarded.previous = guarded.next = guarded
    cdef size_t front = max(request.alignment, <size_t>GUARD)
    cdef Request padded = request[0]
    padded.size = front + request.size + back_guard(request.size)
    cdef Status status
    if request.may_overflow:
        status = alloc_overflowing(region, &padded, &guarded.block)
    else:
        status = arena_alloc_slow(region, &padded, Counters(0, 0, 0, 0), &guarded.block)
    request.pending, request.overflow = padded.pending, padded.overflow
    if status != OK:
        discard(guarded)
        return status
    guarded.ptr = guarded.block.address + front
    guarded.size, guarded.region = request.size, region
    status = fill(debug, guarded.ptr - GUARD, GUARD, GUARD_BYTE)
    if status == OK:
        status = fill(debug, guarded.ptr + guarded.size, back_guard(guarded.size), GUARD_BYTE)
    if status != OK:
        make_idle(debug, guarded, False)
        return status
    if holds_gil():
        with gil:
            guarded.site = call_site()
    lock(&debug.state.lock)
    link(&debug.live, guarded)
    guarded.drops = region.drops
    region.used += guarded.size
    unlock(&debug.state.lock)
    block[0] = BackendBlock(guarded.ptr, <uintptr_t>guarded)
    return OK


cdef Status free_guarded(DebugState* debug, Guarded* guarded) noexcept nogil:
    cdef uint8_t[2 * GUARD + UNIT] guards
    cdef size_t behind = back_guard(guarded.size)
    lock(&debug.state.lock)
    wait_for_moves(debug.state)
    cdef bint was_dropped = guarded.drops != guarded.region.drops
    unlock(&debug.state.lock)
    if was_dropped:  # The guard bytes went with the contents.
        make_idle(debug, guarded, False)
        return OK
    cdef Status status = read(debug, guarded.ptr - GUARD, GUARD, guards)
    if status == OK:
        status = read(debug, guarded.ptr + guarded.size, behind, guards + <size_t>GUARD)
    if status == OK:
        status = fill(debug, guarded.ptr, guarded.size, POISON_BYTE)
    if status != OK:
        return status
    cdef size_t index = 0
    while index < GUARD + behind and guards[index] == GUARD_BYTE:
        index += 1
    if index < GUARD + behind:  # a free cannot raise, and may have no GIL to warn with
        fprintf(
            stderr,
            "cymempool: something wrote %s of the %zu bytes at %#zx, allocated at %s\n",
            <char*>"before the start" if index < GUARD else <char*>"past the end",
            guarded.size,
            <size_t>guarded.ptr,
            guarded.site if guarded.site != NULL else <char*>"an unknown place",
        )
    make_idle(debug, guarded, index < GUARD + behind)
    return OK


cdef void make_idle(DebugState* debug, Guarded* guarded, bint was_overrun) noexcept nogil:
    lock(&debug.state.lock)
    if debug.state.releases_idle:
        note_use(debug.state, guarded.block.address, guarded.block.size)
    if debug.state.asleep or debug.state.overflowed:
        put_in_tiers(guarded.region, guarded.block, NULL, 0)
    else:
        heap_free(&guarded.region.heap, &guarded.region.heap.idle, guarded.block, 0)
    if was_overrun:
        link(&debug.overrun, guarded)
    unlock(&debug.state.lock)
    if not was_overrun:
        discard(guarded)


cdef Status fill(DebugState* debug, uintptr_t address, size_t size, uint8_t byte) noexcept nogil:
    if debug.device == HOST:
        memset(<void*>address, byte, size)
        return OK
    return on_device(debug.device, address, size, byte, NULL)


cdef Status read(DebugState* debug, uintptr_t address, size_t size, uint8_t* into) noexcept nogil:
    if debug.device == HOST:
        memcpy(into, <void*>address, size)
        return OK
    return on_device(debug.device, address, size, 0, into)


cdef Status on_device(int device, uintptr_t address, size_t size, uint8_t byte, uint8_t* into) noexcept nogil:
    """Read device memory `into` the host or, given NULL, fill it. Waits for that alone."""
    cdef Timeline* service = NULL
    cdef Scope scope
    cdef Status status = service_stream(device, &service) or enter_device(device, &scope)
    if status != OK:
        return status
    if into != NULL:
        status = cuda.cuMemcpyAsync(<uintptr_t>into, address, size, service.handle)
    else:
        status = cuda.cuMemsetD8Async(address, byte, size, service.handle)
    leave_device(&scope)
    return status or synchronize(service)


cdef char* call_site() noexcept:
    try:
        frame = sys._getframe()
    except ValueError:  # compiled code, with no Python above it
        return NULL
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    site = os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    return strdup(site)


cdef list describe(DebugState* debug, Guarded* ring):
    """List a ring as (ptr, size, site), oldest first. It is copied, as no Python runs under the lock."""
    cdef size_t count = 0
    cdef size_t index
    lock(&debug.state.lock)
    cdef Guarded* guarded = ring.next
    while guarded != ring:
        count += 1
        guarded = guarded.next
    cdef Guarded* copies = <Guarded*>malloc((count + 1) * sizeof(Guarded))
    for index in range(count if copies != NULL else 0):
        guarded = guarded.next
        copies[index] = guarded[0]
        copies[index].site = strdup(guarded.site) if guarded.site != NULL else NULL
    unlock(&debug.state.lock)
    if copies == NULL:
        raise MemoryError()
    try:
        return [
            (copy.ptr, copy.size, os.fsdecode(copy.site) if copy.site != NULL else None)
            for copy in copies[:count]
        ]
    finally:
        for index in range(count):
            free(copies[index].site)
        free(copies)
