"""What PyTorch has allocated, by address: tensors, segments, and tensors whose free is pending."""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc

from cymempool._base.atomic cimport fetch_add
from cymempool._base.lock cimport lock, unlock
from cymempool._base.records cimport Records, drop_record, new_record, stock
from cymempool._base.status cimport OK, UNKNOWN_POINTER
from cymempool._base.table cimport Table, table_after, table_find, table_insert, table_remove
from cymempool._core.backend cimport Backend, Use
from cymempool._core.deferred cimport DeferredOp, Drain, defer
from cymempool._core.free cimport free_allocation
from cymempool._core.record_stream cimport add_use, drop_use, new_use, use_on
from cymempool._driver.device cimport MAX_DEVICES
from cymempool._streams.progress cimport has_passed, pending_on
from cymempool._streams.timeline cimport current_epoch, retain
from cymempool.integrations._bridge.pool_refs cimport release_pool
from cymempool.integrations._torch.figures cimport (
    Figures,
    count_in,
    count_out,
    figures,
    figures_lock,
    update_reserved,
)
from cymempool.integrations._torch.interface cimport PENDING, ROUNDING, SEGMENT, TENSOR, Amount


# A tensor that has been dropped while other streams used it. It only counts: the core does the free.
cdef struct PendingFree:
    Entry entry
    TorchBlock block
    Use* uses
    uint64_t epoch

cdef struct Watch:
    DeferredOp op
    PendingFree pending

cdef Table table
cdef Records records


cdef inline Amount amount_of(Record* record) noexcept nogil:
    return Amount(1, record.allocation.size, record.requested)


cdef inline TorchBlock block_of(Entry* entry) noexcept nogil:
    cdef Record* record = <Record*>entry
    cdef int kind = entry.key % ROUNDING
    if kind == PENDING:
        return (<PendingFree*>entry).block
    cdef Allocation* made = &record.allocation
    return TorchBlock(made.ptr, made.size, record.requested, made.timeline.handle, record.ref.op.device, kind)


cdef bint keep_record(Record* record) noexcept nogil:
    """Copy a record into the table. False if malloc fails."""
    cdef Record* kept = NULL
    cdef Figures* own = &figures[record.ref.op.device]
    # Only a pool with a cache of ours can say what it has reserved without asking the driver.
    cdef size_t reserved = (<Backend>record.ref.pool)._reserved() if (<Backend>record.ref.pool)._caches else 0
    lock(&figures_lock)
    if stock(&records, sizeof(Record), 1):
        kept = <Record*>new_record(&records)
        kept[0] = record[0]
        table_insert(&table, &kept.entry)
        kept.ref.held += kept.allocation.size
        if kept.entry.key % ROUNDING == TENSOR:
            count_in(&own.stats.allocated, amount_of(kept))
            count_in(&own.stats.active, amount_of(kept))
    cdef bint may_have_grown = reserved != own.pool_seen or record.entry.key % ROUNDING == SEGMENT
    may_have_grown |= own.stats.active.current.bytes > own.stats.reserved.current.bytes
    own.pool_seen = reserved
    unlock(&figures_lock)
    if may_have_grown:
        update_reserved(record.ref.op.device)
    return kept != NULL


cdef bint take_out_record(uintptr_t key, Record* record) noexcept nogil:
    """A tensor that other streams have used stays active: see `free_tensor`."""
    lock(&figures_lock)
    cdef Entry* entry = table_find(&table, key)
    if entry != NULL:
        table_remove(&table, entry)
        record[0] = (<Record*>entry)[0]
        drop_record(&records, entry)
        record.ref.held -= record.allocation.size
        if key % ROUNDING == TENSOR:
            count_out(&figures[record.ref.op.device].stats.allocated, amount_of(record))
            if record.allocation.uses == NULL:
                count_out(&figures[record.ref.op.device].stats.active, amount_of(record))
    unlock(&figures_lock)
    return entry != NULL


cdef void free_record(Record* record) noexcept nogil:
    free_allocation(<Backend>record.ref.pool, &record.allocation, False)
    release_pool(record.ref)


cdef void free_tensor(Record* record) noexcept nogil:
    """Free a tensor's record that has been taken out."""
    if record.allocation.uses == NULL:
        free_record(record)
        return
    cdef PendingFree pending = PendingFree(record.entry, block_of(&record.entry), NULL, current_epoch())
    cdef Use* use = record.allocation.uses
    cdef Use* copy
    while use != NULL:
        if use.timeline != record.allocation.timeline:
            copy = new_use(retain(use.timeline), pending.uses)
            pending.uses = copy if copy != NULL else pending.uses
        use = use.next
    cdef Watch* watch = NULL
    if free_allocation(<Backend>record.ref.pool, &record.allocation, False):
        watch = <Watch*>malloc(sizeof(Watch))
    release_pool(record.ref)
    if watch == NULL:
        end_pending(&pending)
        return
    pending.entry.key += PENDING
    pending.block.kind = PENDING
    # It names no device, since no allocation has anything to gain from waiting for it.
    watch[0] = Watch(DeferredOp(NULL, NULL, MAX_DEVICES, 0, check_pending), pending)
    lock(&figures_lock)
    table_insert(&table, &watch.pending.entry)
    unlock(&figures_lock)
    defer(&watch.op)


cdef bint check_pending(DeferredOp* op, Drain* context) noexcept nogil:
    cdef PendingFree* pending = &(<Watch*>op).pending
    while pending.uses != NULL and has_passed(pending.uses.timeline, pending.epoch, context.poll):
        pending.uses = drop_use(pending.uses)
    if pending.uses != NULL:
        op.waits_for = pending_on(pending.uses.timeline)
        return False
    end_pending(pending)
    free(op)
    return True


cdef void end_pending(PendingFree* pending) noexcept nogil:
    while pending.uses != NULL:
        pending.uses = drop_use(pending.uses)
    lock(&figures_lock)
    table_remove(&table, &pending.entry)
    cdef TorchBlock* block = &pending.block
    count_out(&figures[block.device].stats.active, Amount(1, block.size, block.requested))
    unlock(&figures_lock)


cdef Status record_use(uintptr_t key, Timeline* timeline) noexcept nogil:
    cdef Use* use = NULL
    cdef Status status = use_on(timeline, &use)
    if status != OK:
        return status
    lock(&figures_lock)
    cdef Record* record = <Record*>table_find(&table, key)
    cdef bint added = record != NULL and add_use(&record.allocation, use)
    unlock(&figures_lock)
    if not added:
        drop_use(use)
    return OK if record != NULL else UNKNOWN_POINTER


cdef int find_block(void* ptr, int kind, TorchBlock* block) noexcept nogil:
    if <uintptr_t>ptr % ROUNDING:
        return False
    lock(&figures_lock)
    cdef Entry* entry = table_find(&table, <uintptr_t>ptr + kind)
    if entry != NULL:
        block[0] = block_of(entry)
    unlock(&figures_lock)
    return entry != NULL


cdef size_t list_blocks(int device, TorchBlock* blocks, size_t room) noexcept nogil:
    cdef size_t count = 0
    lock(&figures_lock)
    cdef Entry* entry = table_after(&table, NULL)
    while entry != NULL:
        if block_of(entry).device == device:
            if count < room:
                blocks[count] = block_of(entry)
            count += 1
        entry = table_after(&table, entry)
    unlock(&figures_lock)
    return count


def pool_holding(uintptr_t base, uintptr_t end):
    """The pool of the live tensor or segment that starts at `base` and reaches `end`, or None."""
    cdef PoolRef* ref = NULL
    if base % ROUNDING:
        return None
    lock(&figures_lock)
    cdef Record* record = <Record*>table_find(&table, base + TENSOR)
    if record == NULL:
        record = <Record*>table_find(&table, base + SEGMENT)
    if record != NULL and end <= base + record.allocation.size:
        ref = record.ref
        fetch_add(&ref.references, 1)
    unlock(&figures_lock)
    if ref == NULL:
        return None
    pool = <object>ref.pool
    release_pool(ref)
    return pool
