"""The figures of `torch.cuda.memory_stats`.

These are kept apart from the pool's, which other libraries share, and whose peaks a program's
`reset_peak_memory_stats` must not reset.
"""

from cymempool._base.atomic cimport load, store
from cymempool._base.lock cimport guard_across_fork, lock, unlock
from cymempool._core.backend cimport Backend
from cymempool._core.usage cimport OWNER_TORCH, holding_of
from cymempool.integrations._bridge.pool_refs cimport PoolRef, pool_after


guard_across_fork(&figures_lock)


cdef void update_reserved(int device) noexcept nogil:
    """PyTorch's reserved bytes are those that it holds, and those that no library does."""
    cdef Figures* own = &figures[device]
    cdef size_t idle = 0, held = 0, reserved
    cdef PoolRef* ref = pool_after(OWNER_TORCH, device, NULL)
    while ref != NULL:
        reserved = (<Backend>ref.pool)._reserved()
        lock((<Backend>ref.pool)._lock)
        idle += reserved - min(reserved, (<Backend>ref.pool)._counters.used)
        unlock((<Backend>ref.pool)._lock)
        lock(&figures_lock)
        held += ref.held
        unlock(&figures_lock)
        ref = pool_after(OWNER_TORCH, device, ref)
    lock(&figures_lock)
    own.stats.idle = idle
    cdef int64_t total = max(<int64_t>(held + idle) + own.outside, own.stats.allocated.current.bytes)
    cdef int64_t change = total - own.stats.reserved.current.bytes
    if change > 0:
        count_in(&own.stats.reserved, Amount(1, change, 0))
    elif change < 0:
        count_out(&own.stats.reserved, Amount(1, -change, 0))
    unlock(&figures_lock)


cdef void set_cap(int device, int64_t cap) noexcept nogil:
    lock(&figures_lock)
    figures[device].cap = cap
    apply_cap(device)
    unlock(&figures_lock)


cdef void apply_cap(int device) noexcept nogil:
    cdef Figures* own = &figures[device]
    store(&holding_of(device, OWNER_TORCH).bound, max(own.cap - own.outside, 1) if own.cap else 0)


cdef void follow(Tally* tally, Amount* known, Amount present) noexcept nogil:
    cdef Amount higher = most(present, known[0])
    count_out(tally, minus(higher, present))
    count_in(tally, minus(higher, known[0]))
    known[0] = present


cdef void count_private(int device, const Amount* live, const Amount* active, int64_t outside) noexcept nogil:
    """Take note of what PyTorch's own allocator now has on a device."""
    cdef Figures* own = &figures[device]
    lock(&figures_lock)
    follow(&own.stats.allocated, &own.private_live, live[0])
    follow(&own.stats.active, &own.private_active, active[0])
    cdef bint has_changed = own.outside != outside
    own.outside = outside
    apply_cap(device)
    unlock(&figures_lock)
    if has_changed:
        update_reserved(device)


cdef void read_stats(int device, TorchStats* stats) noexcept nogil:
    update_reserved(device)
    lock(&figures_lock)
    stats[0] = figures[device].stats
    stats.retries = load(&holding_of(device, OWNER_TORCH).shortages) - figures[device].shortages_at_reset
    unlock(&figures_lock)
    # Another thread may have allocated since the update.
    stats.reserved.current.bytes = max(stats.reserved.current.bytes, stats.allocated.current.bytes)
    stats.reserved.peak.bytes = max(stats.reserved.peak.bytes, stats.allocated.peak.bytes)


cdef void reset_peaks(int device) noexcept nogil:
    cdef TorchStats* stats = &figures[device].stats
    update_reserved(device)
    lock(&figures_lock)
    stats.allocated.peak = stats.allocated.current
    stats.active.peak = stats.active.current
    stats.reserved.peak = stats.reserved.current
    unlock(&figures_lock)


cdef void reset_totals(int device) noexcept nogil:
    cdef TorchStats* stats = &figures[device].stats
    update_reserved(device)
    lock(&figures_lock)
    stats.allocated.added = stats.active.added = stats.reserved.added = Amount(0, 0, 0)
    stats.allocated.removed = stats.active.removed = stats.reserved.removed = Amount(0, 0, 0)
    figures[device].shortages_at_reset = load(&holding_of(device, OWNER_TORCH).shortages)
    unlock(&figures_lock)
