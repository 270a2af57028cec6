"""The pools that a library uses: each device's registered one, and earlier ones that hold its blocks."""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport calloc, free

from cymempool._base.atomic cimport fetch_add, increment_unless_zero, load
from cymempool._base.lock cimport Lock, guard_across_fork, lock, unlock
from cymempool._core.backend cimport MAY_RUN_PYTHON, MAY_WAIT, Backend
from cymempool._core.deferred cimport Drain, defer, drain, keep_alive
from cymempool._core.usage cimport OWNER_COUNT
from cymempool._driver.device cimport HOST, MAX_DEVICES

from cymempool._execution import registry


cdef Lock refs_lock
# Retained. NULL from a change in the registry until the library's next allocation.
cdef PoolRef* current[OWNER_COUNT][MAX_DEVICES]
cdef PoolRef* every[OWNER_COUNT][MAX_DEVICES]
cdef uint64_t changes
guard_across_fork(&refs_lock)


cdef PoolRef* current_pool(int owner, int device) noexcept nogil:
    """Return a reference to the registered pool, or NULL if `open_pool` must find it."""
    lock(&refs_lock)
    cdef PoolRef* ref = current[owner][device]
    if ref != NULL:
        fetch_add(&ref.references, 1)
    unlock(&refs_lock)
    return ref


cdef PoolRef* open_pool(int owner, int device, find) except NULL:
    """Return a reference to the pool that `find(device)` gives, and make that the current one."""
    cdef uint64_t seen
    cdef PoolRef* ref = NULL
    while ref == NULL:
        seen = load(&changes)
        ref = ref_to(find(device), owner, device)
        lock(&refs_lock)
        if current[owner][device] == NULL and seen == load(&changes):
            current[owner][device], ref = ref, NULL
        unlock(&refs_lock)
        if ref != NULL:
            release_pool(ref)
        ref = current_pool(owner, device)
    return ref


cdef PoolRef* ref_to(Backend pool, int owner, int device) except NULL:
    cdef PoolRef* ref = pool_after(owner, device, NULL)
    while ref != NULL and ref.pool != <void*>pool:
        ref = pool_after(owner, device, ref)
    if ref != NULL:
        return ref
    ref = <PoolRef*>calloc(1, sizeof(PoolRef))
    if ref == NULL:
        raise MemoryError()
    Py_INCREF(pool)
    ref[0] = PoolRef(DeferredOp(NULL, NULL, device, 0, end_ref), NULL, <void*>pool, 1, owner, 0)
    lock(&refs_lock)
    ref.next = every[owner][device]
    every[owner][device] = ref
    unlock(&refs_lock)
    return ref


cdef PoolRef* pool_after(int owner, int device, PoolRef* previous) noexcept nogil:
    """Walk a device's pools, from NULL to NULL. The reference moves on with the walk."""
    lock(&refs_lock)
    cdef PoolRef* ref = every[owner][device] if previous == NULL else previous.next
    while ref != NULL and not increment_unless_zero(&ref.references):
        ref = ref.next
    unlock(&refs_lock)
    if previous != NULL:
        release_pool(previous)
    return ref


cdef void release_pool(PoolRef* ref) noexcept nogil:
    if fetch_add(&ref.references, -1) != 1:
        return
    cdef PoolRef** link = &every[ref.owner][ref.op.device]
    lock(&refs_lock)
    while link[0] != ref:
        link = &link[0].next
    link[0] = ref.next
    unlock(&refs_lock)
    fetch_add(&pool_refs_ending, 1)
    defer(&ref.op)


cdef bint end_ref(DeferredOp* op, Drain* context) noexcept nogil:
    if not context.rights & MAY_RUN_PYTHON:
        return False
    give_up((<PoolRef*>op).pool)
    free(op)
    fetch_add(&pool_refs_ending, -1)
    return True


cdef void give_up(void* pool) noexcept with gil:
    keep_alive(<Backend>pool)
    Py_DECREF(<object>pool)


def forget_current(int device):
    """Have the next allocation on a device ask for its pool again."""
    if device != HOST:
        for owner in range(OWNER_COUNT):
            forget_owners_current(owner, device)


cdef forget_owners_current(int owner, int device):
    lock(&refs_lock)
    fetch_add(&changes, 1)
    cdef PoolRef* ref = current[owner][device]
    current[owner][device] = NULL
    unlock(&refs_lock)
    if ref != NULL:
        pool = <Backend>ref.pool
        release_pool(ref)
        drain(pool, MAY_RUN_PYTHON | MAY_WAIT)


def pools_in_use(int owner, int device):
    """The pools of a device that a library uses."""
    pools = []
    cdef PoolRef* ref = pool_after(owner, device, NULL)
    while ref != NULL:
        pools.append(<object>ref.pool)
        ref = pool_after(owner, device, ref)
    return pools


registry.watchers.append(forget_current)
