"""The table of hooks.h, and the smaller of its functions."""

from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.overflow cimport bar_overflow
from cymempool._allocators.arena.page_table cimport Mapping
from cymempool._allocators.arena.shrink cimport trim_arena
from cymempool._allocators.arena.span_view cimport Part, next_shown
from cymempool._allocators.arena.state cimport State
from cymempool._base.atomic cimport load
from cymempool._base.gil cimport drop_gil, is_python_thread, retake_gil
from cymempool._base.lock cimport lock, unlock
from cymempool._base.status cimport EXITING, FORKED, NOT_STARTED, OK, UNKNOWN_POINTER, Status
from cymempool._base.table cimport Entry, table_after
from cymempool._core.backend cimport MAY_RUN_PYTHON, MAY_WAIT, THOROUGH, Away, Backend
from cymempool._core.deferred cimport drain
from cymempool._core.usage cimport FIRST_LIBRARY, OWNER_COUNT, OWNER_TORCH, holding_of
from cymempool._driver.cuda cimport driver_status
from cymempool._driver.device cimport MAX_DEVICES, free_memory, retain_context
from cymempool._streams.group cimport torch_streams
from cymempool._streams.progress cimport Wait, new_wait, wait_until_passed
from cymempool._streams.timeline cimport Timeline, current_epoch, release
from cymempool.integrations._bridge.pool_refs cimport PoolRef, current_pool, pool_after, release_pool
from cymempool.integrations._torch.allocation cimport allocate, allocate_segment, get_fraction, set_fraction
from cymempool.integrations._torch.figures cimport count_private, read_stats, reset_peaks, reset_totals
from cymempool.integrations._torch.interface cimport (
    NOT_OURS,
    PAGE,
    ROUNDING,
    SMALL_WORKSPACE,
    SUCCESS,
    Hooks,
    TorchBlock,
    TorchStream,
    explain,
    report,
)
from cymempool.integrations._torch.records cimport (
    Record,
    find_block,
    free_tensor,
    list_blocks,
    record_use,
    take_out_record,
)
from cymempool.integrations._torch.segments cimport (
    collect_later,
    drain_segments,
    forget_graphs,
    free_segment,
    note_graph,
)
from cymempool.integrations._torch.streams cimport (
    add_stream,
    begin_capture,
    end_capture,
    find_timeline,
    set_stream_lister,
)

from cymempool.integrations._bridge.pool_refs import pools_in_use
from cymempool.integrations._torch import settings


cdef Hooks hooks
hooks.allocate = allocate
hooks.deallocate = deallocate
hooks.record_stream = record_stream
hooks.empty_cache = empty_cache
hooks.largest_block = largest_block
hooks.read_stats = read_stats
hooks.poll_frees = poll_frees
hooks.reset_peaks = reset_peaks
hooks.reset_totals = reset_totals
hooks.get_fraction = get_fraction
hooks.set_fraction = set_fraction
hooks.grant_access = grant_access
hooks.set_stream_lister = set_stream_lister
hooks.add_stream = add_stream
hooks.begin_capture = begin_capture
hooks.end_capture = end_capture
hooks.allocate_segment = allocate_segment
hooks.free_segment = free_segment
hooks.note_graph = note_graph
hooks.forget_graphs = forget_graphs
hooks.count_private = count_private
hooks.collect_later = collect_later
hooks.find = find_block
hooks.list_blocks = list_blocks
hooks.list_pages = list_pages
hooks.bar_overflow = bar_overflow
hooks.drop_gil = drop_gil
hooks.retake_gil = retake_gil


cdef int deallocate(void* ptr, int* device, size_t* size) noexcept nogil:
    cdef Record record
    size[0] = 0
    if ptr == NULL or driver_status() == FORKED or driver_status() == EXITING:
        return SUCCESS
    if <uintptr_t>ptr % ROUNDING or not take_out_record(<uintptr_t>ptr, &record):
        return NOT_OURS
    device[0] = record.ref.op.device
    size[0] = record.allocation.size
    free_tensor(&record)
    return SUCCESS


cdef int record_stream(void* ptr, const TorchStream* stream, char* error) noexcept nogil:
    cdef Timeline* timeline = NULL
    if ptr == NULL or driver_status() == FORKED or driver_status() == EXITING:
        return SUCCESS
    if <uintptr_t>ptr % ROUNDING or driver_status() == NOT_STARTED:
        return NOT_OURS
    cdef Status status = find_timeline(stream, &timeline)
    if status == OK:
        status = record_use(<uintptr_t>ptr, timeline)
        release(timeline)
    return SUCCESS if status == OK else NOT_OURS if status == UNKNOWN_POINTER else explain(status, error)


cdef void empty_cache() noexcept nogil:
    """PyTorch's own waits for the GPU, so programs expect all that they have freed to go."""
    cdef int rights = MAY_WAIT | THOROUGH | (MAY_RUN_PYTHON if is_python_thread() else 0)
    cdef PoolRef* ref
    cdef int device
    for device in range(0 if driver_status() else MAX_DEVICES):
        ref = pool_after(OWNER_TORCH, device, NULL)
        while ref != NULL:
            trim(<Backend>ref.pool, rights)
            ref = pool_after(OWNER_TORCH, device, ref)


cdef void trim(Backend pool, int rights) noexcept nogil:
    cdef Wait wait = new_wait(pool._wait_timeout)
    drain(pool, rights)
    wait_until_passed(&torch_streams.timeline, current_epoch(), &wait)
    drain_segments(pool, rights, &wait)
    pool._trim(0)
    drain(pool, rights)  # An arena's upstream may have deferred what it was just given.


cdef size_t largest_block(int device) noexcept nogil:
    """About the most that one request could get on the device. cuDNN chooses its workspace by it."""
    cdef size_t free = 0
    if driver_status() or retain_context(device) != OK or free_memory(device, &free) != OK:
        return 0
    cdef PoolRef* ref = current_pool(OWNER_TORCH, device)
    if ref == NULL:
        return free
    cdef size_t most = min(free + (<Backend>ref.pool)._reserved(), (<Backend>ref.pool)._limit)
    lock((<Backend>ref.pool)._lock)
    cdef Away away = (<Backend>ref.pool)._away()
    unlock((<Backend>ref.pool)._lock)
    release_pool(ref)
    cdef size_t used = 0
    cdef int owner
    for owner in range(FIRST_LIBRARY, OWNER_COUNT):
        used += load(&holding_of(device, owner).used)
    most -= min(most, used - min(used, away.asleep))
    return max(most, <size_t>SMALL_WORKSPACE) if away.allowed else most


cdef void poll_frees(int device) noexcept nogil:
    cdef PoolRef* ref = NULL if driver_status() else pool_after(OWNER_TORCH, device, NULL)
    if ref != NULL:
        drain(<Backend>ref.pool, 0)
        release_pool(ref)


cdef size_t list_pages(int device, TorchBlock* pages, size_t room) noexcept nogil:
    """The pages and slabs of the device's arenas, with each byte at the address where a block has it."""
    cdef size_t count = 0
    cdef Part part
    cdef State* state
    cdef Entry* entry
    cdef PoolRef* ref = pool_after(OWNER_TORCH, device, NULL)
    while ref != NULL:
        state = <State*>(<Backend>ref.pool)._shrinker
        if state != NULL and state.shrinker.trim == trim_arena:
            lock(&state.lock)
            entry = table_after(&state.pages.mappings, NULL)
            while entry != NULL:
                part = Part(0, 0)
                while next_shown(<Mapping*>entry, &part):
                    if count < room:
                        pages[count] = TorchBlock(
                            entry.key + part.start, part.end - part.start, 0, NULL, device, PAGE
                        )
                    count += 1
                entry = table_after(&state.pages.mappings, entry)
            unlock(&state.lock)
        ref = pool_after(OWNER_TORCH, device, ref)
    return count


cdef int grant_access(int device, int peer, char* error) noexcept nogil:
    with gil:
        try:
            settings.grant_access(device, peer, pools_in_use(OWNER_TORCH, device))
        except BaseException as failure:
            return report(failure, error)
    return SUCCESS


def table_address():
    """The address of the `cym_torch_hooks`."""
    return <uintptr_t>&hooks
