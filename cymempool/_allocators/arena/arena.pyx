"""The `Arena` allocator."""

cimport cython
from cpython.pylifecycle cimport Py_IsInitialized
from libc.stdint cimport SIZE_MAX, uint64_t, uintptr_t
from libc.stdio cimport fprintf, stderr
from libc.stdlib cimport calloc, free

from cymempool._allocators.arena.backing cimport open_backing
from cymempool._allocators.arena.collectives cimport may_unmap_unasked
from cymempool._allocators.arena.debug cimport (
    DebugState,
    Guarded,
    allocate_guarded,
    begin_debug,
    describe,
    end_debug,
    free_guarded,
    unlink,
)
from cymempool._allocators.arena.grow cimport arena_alloc_slow
from cymempool._allocators.arena.heap cimport GRANULE, UNIT, Block
from cymempool._allocators.arena.heap_check cimport check_arena
from cymempool._allocators.arena.host_pages cimport destroy_leaving, open_host_pages
from cymempool._allocators.arena.off_device cimport read_off_device
from cymempool._allocators.arena.overflow cimport alloc_overflowing
from cymempool._allocators.arena.page_table cimport set_access
from cymempool._allocators.arena.regions cimport (
    IN_SPAN,
    TAGGED,
    block_of,
    cookie_for,
    count_freed,
    init_region,
    open_region,
    region_after,
    region_of,
    untagged_cookie,
)
from cymempool._allocators.arena.release cimport answer_timer, note_use_of_all, release_idle
from cymempool._allocators.arena.shrink cimport destroy_state, retire, shrink_to, trim_arena, trim_host
from cymempool._allocators.arena.sleep cimport (
    Order,
    awake_tags,
    find_obstacle,
    sleep_arena,
    wait_for_users,
    wake_arena,
)
from cymempool._allocators.arena.spans cimport free_span
from cymempool._allocators.arena.state cimport Region, Span, State, has_slabs, is_ordinary_host_memory
from cymempool._allocators.arena.stream_lists cimport put_in_list, take_at_hand
from cymempool._allocators.arena.tags cimport UNKNOWN_TAG, any_tag, current_tag, known_tag
from cymempool._allocators.arena.tiers cimport put_back
from cymempool._base.atomic cimport exchange, load, store
from cymempool._base.bits cimport round_up
from cymempool._base.compiler cimport unlikely
from cymempool._base.lock cimport guard_across_fork, lock, unlock
from cymempool._base.status cimport AT_LIMIT, NO_HOST_MEMORY, NO_MEMORY, NO_RECORDS, OK, Status
from cymempool._core.allocator cimport Allocator
from cymempool._core.backend cimport (
    IN_STREAM_ORDER,
    MAX_ALIGNMENT,
    MAY_RECOVER,
    TRIM_RIGHTS,
    Away,
    Backend,
    BackendBlock,
    Counters,
    OffDevice,
    Request,
)
from cymempool._core.deferred cimport drain
from cymempool._core.shrinkers cimport Shrinker, register_shrinker
from cymempool._core.usage cimport note_moved
from cymempool._driver.cuda cimport driver_status
from cymempool._driver.device cimport HOST, check_device, check_peers, free_memory, open_device
from cymempool._driver.loader cimport check
from cymempool._streams.timeline cimport Timeline

import gc
import os
import sys

from cymempool._allocators.arena import tags
from cymempool._base.errors import OutOfMemoryError, UnsupportedError, device_mismatch
from cymempool._base.sizes import format_size, host_memory, parse_seconds, parse_size
from cymempool._driver.device import device_capacity


cdef size_t DEFAULT_HEADROOM = 256 << 20
cdef size_t DESTROYED_AT_ONCE = 256 << 20  # of host pages: the most that an exit or a fork waits for
cdef double SHORTEST_TICK = 0.02
cdef double LONGEST_TICK = 1
cdef const char* OVERFLOW_WARNING = (
    "device %d is full or at its limit, so host memory now stands in for some of its own. "
    "Work on that memory is many times slower; Stats.on_host says how much there is"
)
cdef str RELEASE_WARNING = (
    "release_after has no effect from now on: this job has several ranks and has captured a graph, so NCCL "
    "may have registered the pages; trim_to and torch.cuda.empty_cache() still release them"
)


@cython.no_gc_clear
cdef class Arena(Allocator):
    """A pool that splits and merges blocks over reserved addresses, and maps pages as it grows.

    `Arena(HOST)` holds ordinary memory and needs no GPU; with `pinned` it is page-locked. With an
    `upstream` allocator it takes slabs from that instead of pages. `limit` caps the reserved bytes.
    `on_out_of_memory(size)` is the last resort: it frees something and returns True for another try.
    `debug`, or CYMEMPOOL_DEBUG=1, adds guard bytes, poison and `leaks`. `overflow` and `release_after`
    are off unless they are given: see those attributes.
    """

    cdef State* _state
    cdef DebugState _debug  # its state is NULL unless debugging
    cdef uint64_t _has_warned  # of overflow; atomic
    cdef bint _has_warned_of_nccl

    def __init__(
        self,
        device=None,
        *,
        limit=None,
        pinned=False,
        upstream=None,
        on_out_of_memory=None,
        debug=False,
        overflow=None,
        release_after=None,
    ):
        self._check_unopened()
        if on_out_of_memory is not None and not callable(on_out_of_memory):
            raise TypeError(f"on_out_of_memory must be callable, not {type(on_out_of_memory).__name__}")
        cdef int ordinal = choose_device(device, pinned, upstream)
        cdef size_t most = parse_limit(limit, ordinal)
        cdef Allocator source = upstream
        cdef str memory_type = "cuda" if ordinal != HOST else "cuda-pinned" if pinned else "host"
        self._state = new_state(ordinal, pinned, source)
        self._lock = &self._state.lock
        self._shrinker = &self._state.shrinker
        self._limit = self._state.limit = most
        if ordinal == HOST and source is None:
            self._largest = host_memory()
        self._alignment = MAX_ALIGNMENT
        self._on_out_of_memory = on_out_of_memory
        self._is_acyclic = on_out_of_memory is None and type(self) is Arena
        if source is not None:
            memory_type = source._memory_type
            self._needs_driver = source._needs_driver
        self._state.has_regions = memory_type == "cuda"
        if debug or os.environ.get("CYMEMPOOL_DEBUG", "0") not in ("", "0"):
            from cymempool._allocators.arena import leaks

            begin_debug(&self._debug, self._state, ordinal if memory_type == "cuda" else HOST)
            leaks.watched.add(self)
        else:
            self._state.makes_spans = source is None
            self._caches = True
            self._freeing = IN_STREAM_ORDER
        self._open(ordinal, memory_type)
        if overflow is not None:
            self.overflow = overflow
        if release_after is not None:
            self.release_after = release_after

    cdef void _teardown(self) noexcept:
        Allocator._teardown(self)
        if self._debug.state != NULL:
            report_leaks(&self._debug)
            end_debug(&self._debug)
        if self._state != NULL:
            retire(self._state)

    @property
    def limit(self):
        """The most bytes that may be reserved, or None. What is above it goes back as it becomes idle."""
        return None if self._limit == SIZE_MAX else self._limit

    @limit.setter
    def limit(self, limit):
        cdef State* state = self._usable_state()
        cdef size_t most = parse_limit(limit, self._device)
        lock(self._lock)
        self._limit = state.limit = most
        unlock(self._lock)
        if load(&state.reserved) > most and may_unmap_unasked(state):
            drain(self, TRIM_RIGHTS)
            check(shrink_to(state, most, True, True))

    @property
    def headroom(self):
        """The bytes that growth leaves free on the device, for NCCL and the like (256 MiB at first)."""
        return self._usable_state().headroom

    @headroom.setter
    def headroom(self, headroom):
        cdef State* state = self._usable_state()
        cdef size_t size = parse_size(headroom, lambda: device_capacity(self._device))
        lock(self._lock)
        state.headroom = size
        unlock(self._lock)

    @property
    def overflow(self):
        """The most bytes of host memory that may stand in when the device or the limit is full, or None.

        A percentage is of the host's memory. Lowering it moves nothing: `wake` brings pages back.
        """
        return self._usable_state().overflow or None

    @overflow.setter
    def overflow(self, overflow):
        cdef State* state = self._usable_state()
        cdef size_t most = 0 if overflow is None else parse_size(overflow, host_memory)
        if most:
            self._check_overflow()
        lock(self._lock)
        state.overflow = min(most, SIZE_MAX >> 2)
        unlock(self._lock)
        if most:
            self._start_upkeep()

    @property
    def release_after(self):
        """The seconds after which an idle page goes back to the driver by itself, or None for never."""
        cdef State* state = self._usable_state()
        return state.release_after if state.releases_idle else None

    @release_after.setter
    def release_after(self, release_after):
        cdef State* state = self._usable_state()
        cdef bint is_on = release_after is not None
        cdef double seconds = parse_seconds(release_after, "release_after") if is_on else 0
        if is_on and has_slabs(state):
            self._check_own_pages("release_after")
        lock(self._lock)
        if is_on and not state.releases_idle:
            note_use_of_all(state)
        state.releases_idle, state.release_after = is_on, seconds
        unlock(self._lock)
        if is_on:
            self._start_upkeep()

    @property
    def _upstream(self):
        cdef State* state = self._usable_state()
        return <object>state.pages.backing.upstream if has_slabs(state) else None

    def enable_access_from(self, *devices):
        """Let these devices read and write the arena's memory, that of live buffers included."""
        self._set_access(devices, True)

    def disable_access_from(self, *devices):
        """Undo `enable_access_from`. No work on these devices may still be using the memory."""
        self._set_access(devices, False)

    def is_accessible_from(self, device):
        """Whether a device, or HOST, can read and write the arena's memory."""
        cdef State* state = self._usable_state()
        cdef int ordinal = check_device(device)
        if ordinal == HOST or ordinal == self._device:
            return ordinal == self._device or self._host_accessible
        if not has_slabs(state):
            return bool(load(&state.pages.backing.accessors) >> ordinal & 1)
        if hasattr(self._upstream, "is_accessible_from"):
            return self._upstream.is_accessible_from(ordinal)
        return self._memory_type in ("cuda-pinned", "cuda-managed")

    def sleep(self, *regions, keep=True):
        """`cymempool.sleep` for this arena alone."""
        cdef bytes chosen = tags.choose(regions)
        self._check_sleep(regions, keep)
        cdef Order order = Order(chosen, len(chosen), keep, self._wait_timeout, 0, 0, 0)
        cdef Status status = self._move(&order, True)
        if status == NO_HOST_MEMORY:
            message = (
                f"cannot sleep: device {self._device} needs {format_size(order.needed)} of host memory, and "
                f"{format_size(order.room)} can be had; free some, or drop a region with keep=False"
            )
            raise OutOfMemoryError(message, order.needed, self.stats(), None)
        check(status)
        return order.moved

    def wake(self, *regions, keep_host=False):
        """`cymempool.wake` for this arena alone."""
        return self._wake(tags.choose(regions), keep_host)

    def _awake_tags(self):
        """The tags of the regions that have a page which is not asleep, with 0 for what is in none."""
        cdef State* state = self._usable_state()
        return set() if has_slabs(state) else awake_tags(state)

    def _wake(self, bytes chosen, keep_host):
        cdef State* state = self._usable_state()
        lock(self._lock)
        cdef bint is_awake = not state.asleep and not state.overflowed
        unlock(self._lock)
        if is_awake:
            return 0
        cdef Order order = Order(chosen, len(chosen), keep_host, self._wait_timeout, 0, 0, 0)
        cdef Status status = self._move(&order, False)
        if status == AT_LIMIT or status == NO_MEMORY:
            gc.collect()
            order.needed = 0
            status = self._move(&order, False)
        if status == AT_LIMIT or status == NO_MEMORY:
            raise failed_wake(self, status, &order)
        if status == NO_HOST_MEMORY:
            message = (
                f"cannot wake: dropped memory that had overflowed fits neither on device {self._device} nor "
                "on the host; free memory, and call wake again"
            )
            raise OutOfMemoryError(message, GRANULE, self.stats(), None)
        check(status)
        return order.moved

    def _check_sleep(self, regions, keep):
        """Raise unless this kind of arena can sleep, and no capture or other process is in the way."""
        cdef State* state = self._usable_state()
        self._check_own_pages("sleep")
        if keep:
            open_host_pages(&state.pages.host, &state.pages.backing, "sleep")
        cdef bytes chosen = tags.choose(regions)
        cdef Order order = Order(chosen, len(chosen), keep, 0, 0, 0, 0)
        check(find_obstacle(state, &order))

    def _check_overflow(self):
        """Raise unless this kind of arena can overflow."""
        cdef State* state = self._usable_state()
        self._check_own_pages("overflow")
        open_host_pages(&state.pages.host, &state.pages.backing, "overflow")

    def _least_host_memory(self, regions):
        """A lower bound on the new host memory that a sleep of these regions takes."""
        stats = self.stats()
        live = self._live_by_region()
        used = sum([live.get(name, 0) for name in set(regions)]) if regions else stats.used
        lock(self._lock)
        cdef size_t off_device = self._state.asleep + self._state.overflowed
        off_device += self._state.pages.host.kept.size + self._state.pages.host.leaving.size
        unlock(self._lock)
        return max(used - off_device, 0)

    def _live_by_region(self):
        """The bytes in use in each named region that has any, asleep or not."""
        cdef Region* region = region_after(&self._state.region) if self._state != NULL else NULL
        cdef size_t used
        found = {}
        while region != NULL:
            lock(self._lock)
            used = region.used
            unlock(self._lock)
            if used:
                found[tags.names[region.entry.key - 1]] = used
            region = region_after(region)
        return found

    def _tend(self):
        """Do some of what `upkeep` is for, and return the seconds until there is more, or None."""
        if driver_status() and self._needs_driver:
            return None
        cdef State* state = self._state
        if state.releases_idle and not self._has_warned_of_nccl and not may_unmap_unasked(state):
            self._has_warned_of_nccl = True
            if not warn_in_python(RELEASE_WARNING):
                print(f"cymempool: {RELEASE_WARNING}", file=sys.stderr)
        release_idle(self, state)
        if destroy_leaving(&state.pages.host, DESTROYED_AT_ONCE):
            return SHORTEST_TICK
        if state.releases_idle:
            return min(max(state.release_after / 4, SHORTEST_TICK), LONGEST_TICK)
        return LONGEST_TICK if state.overflow or state.overflowed else None

    def leaks(self):
        """In debug mode, list what is still allocated as (ptr, size, "file:line"), oldest first."""
        return describe(self._debug_state(), &self._debug.live)

    def overruns(self):
        """In debug mode, list the freed allocations whose guard bytes were changed, like `leaks`."""
        drain(self, TRIM_RIGHTS)
        return describe(self._debug_state(), &self._debug.overrun)

    cdef State* _usable_state(self) except NULL:
        if self._state == NULL:
            raise TypeError("this Arena was never initialised")
        if self._needs_driver:
            check(driver_status())
        return self._state

    cdef int _check_own_pages(self, str what) except -1:
        if has_slabs(self._state):
            raise UnsupportedError(
                f"{what} moves pages, and this pool is made of slabs, which cannot move; "
                "use install('cuda-arena'), or an Arena with no upstream"
            )
        if self._device == HOST:
            raise UnsupportedError(f"{what} is for the arena of a device, and this one is on the host")
        return 0

    cdef Status _move(self, Order* order, bint to_sleep) except? -1:
        cdef Status status
        wait_for_users(self._state)
        drain(self, TRIM_RIGHTS)
        with nogil:
            status = sleep_arena(self._state, order) if to_sleep else wake_arena(self._state, order)
        note_moved(self)
        check_arena(self._state)
        if destroy_leaving(&self._state.pages.host, 0):
            self._start_upkeep()
        return status

    cdef int _start_upkeep(self) except -1:
        from cymempool._allocators.arena import upkeep

        upkeep.watch(self)
        return 0

    cdef DebugState* _debug_state(self) except NULL:
        if self._debug.state == NULL:
            raise ValueError("this Arena keeps no such list; make it with debug=True")
        return &self._debug

    cdef int _set_access(self, tuple devices, bint allowed) except -1:
        cdef State* state = self._usable_state()
        cdef int peer
        cdef Status status
        if has_slabs(state):
            name = "enable_access_from" if allowed else "disable_access_from"
            if not hasattr(self._upstream, name):
                raise UnsupportedError("access to slabs is their upstream's to grant, and this one cannot")
            getattr(self._upstream, name)(*devices)
            return 0
        if not state.pages.backing.from_driver:
            raise UnsupportedError("devices cannot reach ordinary host memory; use Arena(HOST, pinned=True)")
        for peer in check_peers(devices, self._device, allowed):
            with nogil:
                status = set_access(&state.pages, peer, allowed)
            check(status)
        return 0

    cdef BackendBlock _reuse(self, size_t size, size_t alignment, Timeline* timeline) noexcept nogil:
        cdef State* state = self._state
        if unlikely((state.reserved > state.limit) | state.detours | any_tag):
            return reuse_with_care(state, size, alignment, timeline)
        cdef Block* block = take_at_hand(&state.region, round_up(size, UNIT), alignment, timeline)
        return BackendBlock(block.address, untagged_cookie(block)) if block != NULL else BackendBlock(0, 0)

    cdef bint _recycle(self, uintptr_t cookie, Timeline* timeline) noexcept nogil:
        cdef State* state = self._state
        if unlikely(cookie & (TAGGED | IN_SPAN) | state.asleep | state.overflowed | state.releases_idle):
            return recycle_with_care(state, cookie, timeline)
        return put_in_list(&state.region, <Block*>cookie, timeline)

    cdef Status _allocate(self, Request* request, BackendBlock* result) noexcept nogil:
        check_arena(self._state)
        answer_timer(self._state)
        cdef int tag = current_tag() if self._state.has_regions else 0
        lock(self._lock)
        cdef Region* region = open_region(self._state, tag)
        cdef Counters usage = self._counters
        unlock(self._lock)
        if region == NULL:
            return NO_RECORDS
        cdef Block* block = NULL
        cdef Status status
        cdef bint has_overflowed
        if self._debug.state != NULL:
            status = allocate_guarded(&self._debug, region, request, result)
        elif request.may_overflow:
            status = alloc_overflowing(region, request, &block)
        else:
            status = arena_alloc_slow(region, request, usage, &block)
        if request.may_overflow and status == OK:
            lock(self._lock)
            has_overflowed = self._state.overflowed != 0
            unlock(self._lock)
            if has_overflowed and not exchange(&self._has_warned, 1):
                warn_of_overflow(self._device, request)
        if block != NULL:
            lock(self._lock)
            result[0] = BackendBlock(block.address, cookie_for(region, block, request.size))
            unlock(self._lock)
        return status

    cdef Status _deallocate(self, uintptr_t cookie, size_t size, Timeline* timeline) noexcept nogil:
        if self._debug.state != NULL:
            return free_guarded(&self._debug, <Guarded*>cookie)
        if cookie & IN_SPAN:
            return free_span(<Span*>block_of(cookie), timeline)
        lock(self._lock)
        cdef bint kept = self._recycle(cookie, timeline)
        unlock(self._lock)
        return OK if kept else NO_RECORDS

    cdef void _note_free(self, uintptr_t cookie) noexcept nogil:
        if self._debug.state == NULL:
            count_freed(cookie)
            return
        unlink(<Guarded*>cookie)
        (<Guarded*>cookie).region.used -= (<Guarded*>cookie).size

    cdef Status _trim(self, size_t keep) noexcept nogil:
        if self._state == NULL:
            return OK
        check_arena(self._state)
        return shrink_to(self._state, keep, False, True) or trim_host(self._state)

    cdef size_t _reserved(self) noexcept nogil:
        return load(&self._state.reserved) if self._state != NULL else 0

    cdef size_t _peak_reserved(self) noexcept nogil:
        return load(&self._state.peak_reserved) if self._state != NULL else 0

    cdef size_t _on_host(self) noexcept nogil:
        return load(&self._state.pages.host.held) if self._state != NULL else 0

    cdef size_t _peak_on_host(self) noexcept nogil:
        return load(&self._state.pages.host.peak_held) if self._state != NULL else 0

    cdef size_t _beyond_device(self) noexcept nogil:
        cdef State* state = self._state
        return state.asleep + max(state.overflow, state.overflowed) if state != NULL else 0

    cdef Away _away(self) noexcept nogil:
        cdef State* state = self._state
        return Away(state.asleep, state.overflowed, state.overflow) if state != NULL else Away(0, 0, 0)

    cdef void _read_off_device(self, OffDevice* figures) noexcept nogil:
        if self._state != NULL and not has_slabs(self._state) and self._device != HOST:
            read_off_device(self._state, figures)

    cdef Status _reset_peak_reserved(self) noexcept nogil:
        if self._state != NULL:
            lock(self._lock)
            store(&self._state.peak_reserved, self._state.reserved)
            store(&self._state.pages.host.peak_held, self._state.pages.host.held)
            unlock(self._lock)
        return OK

    cdef int _raise(self, Status status) except -1:
        if not self._closed and has_slabs(self._state):
            return (<Allocator>self._state.pages.backing.upstream)._raise(status)
        return Allocator._raise(self, status)


cdef BackendBlock reuse_with_care(
    State* state, size_t size, size_t alignment, Timeline* timeline
) noexcept nogil:
    """`_reuse` for a program with regions. Over the limit, the slow path gives the excess back first."""
    cdef int tag = known_tag() if state.has_regions else 0
    if state.reserved > state.limit or state.detours or tag == UNKNOWN_TAG:
        return BackendBlock(0, 0)
    cdef Region* region = open_region(state, tag)
    cdef Block* block = NULL
    if region != NULL:
        block = take_at_hand(region, round_up(size, UNIT), alignment, timeline)
    if block == NULL:
        return BackendBlock(0, 0)
    return BackendBlock(block.address, cookie_for(region, block, size))


cdef bint recycle_with_care(State* state, uintptr_t cookie, Timeline* timeline) noexcept nogil:
    """`_recycle` for a block that may be in a region or off the device, or whose pages age.

    One in a span is refused, and comes to `_deallocate`, which is outside the lock.
    """
    count_freed(cookie)
    return not cookie & IN_SPAN and put_back(region_of(state, cookie), block_of(cookie), timeline)


cdef void warn_of_overflow(int device, Request* request) noexcept nogil:
    if request.rights & MAY_RECOVER and not request.in_capture:
        with gil:
            if warn_in_python(OVERFLOW_WARNING.decode() % device):
                return
    fprintf(stderr, "cymempool: ")
    fprintf(stderr, OVERFLOW_WARNING, device)
    fprintf(stderr, "\n")


cdef bint warn_in_python(str message) noexcept:
    """False if a filter made an error of it, which the caller has no way to raise."""
    import warnings

    try:
        warnings.warn(message, RuntimeWarning)
    except Warning:
        return False
    return True


cdef object failed_wake(Arena arena, Status status, Order* order):
    cdef size_t room = 0
    device_free = room if free_memory(arena._device, &room) == OK else None
    if status == AT_LIMIT:
        obstacle = f"the limit leaves {format_size(order.room)}; free memory or raise the Arena's limit"
    else:
        obstacle = f"{format_size(room)} is free; free memory, here or in other processes"
    message = (
        f"cannot wake: it takes {format_size(order.needed)} on device {arena._device}, and {obstacle}. "
        "Nothing is lost, and wake can be called again"
    )
    return OutOfMemoryError(message, order.needed, arena.stats(), device_free)


cdef State* new_state(int device, bint pinned, Backend upstream) except NULL:
    cdef State* state = <State*>calloc(1, sizeof(State))
    if state == NULL:
        raise MemoryError()
    try:
        open_backing(&state.pages.backing, device, pinned, upstream)
    except BaseException:
        free(state)
        raise
    state.pages.lock = state.pages.host.lock = &state.lock
    state.limit = SIZE_MAX
    state.headroom = DEFAULT_HEADROOM
    init_region(&state.region, state, 0)
    state.shrinker = Shrinker(NULL, NULL, 0, device, trim_arena, destroy_state)
    guard_across_fork(&state.lock)
    if is_ordinary_host_memory(state):  # It works in a forked child. A fork takes this lock first.
        guard_across_fork(&state.pages.driver_lock)
    register_shrinker(&state.shrinker)
    return state


cdef void report_leaks(DebugState* debug) noexcept:
    if Py_IsInitialized():  # at exit they have been reported already
        from cymempool._allocators.arena import leaks

        leaks.report(describe(debug, &debug.live))


cdef int choose_device(device, bint pinned, upstream) except -2:
    cdef int ordinal
    if upstream is None:
        ordinal = HOST if pinned and device is None else check_device(device)
        if pinned and ordinal != HOST:
            raise ValueError("pinned memory is on the host; use Arena(HOST, pinned=True)")
        return open_device(ordinal)
    if not isinstance(upstream, Allocator) or upstream.memory_type is None:
        raise TypeError(f"upstream must be an Allocator, not {type(upstream).__name__}; see adapt()")
    if pinned and upstream.memory_type != "cuda-pinned":
        raise ValueError(f"pinned=True, but the upstream gives {upstream.memory_type} memory")
    ordinal = upstream.device if device is None else check_device(device)
    if ordinal != upstream.device:
        raise device_mismatch("upstream", upstream.device, "Arena", ordinal)
    return ordinal


cdef size_t parse_limit(limit, int device) except? 1:
    return SIZE_MAX if limit is None else parse_size(limit, lambda: device_capacity(device))
