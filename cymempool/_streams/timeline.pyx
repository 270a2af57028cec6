"""The life of timelines, and the table that finds them by key."""

from libc.stdlib cimport calloc, free

from cymempool._base.atomic cimport increment_unless_zero, store
from cymempool._base.lock cimport guard_across_fork, lock, unlock
from cymempool._base.table cimport Table, table_find, table_insert, table_remove
from cymempool._driver cimport cuda


cdef extern from * nogil:
    """
    static __thread uint64_t cym_thread_number;
    """
    uint64_t cym_thread_number

clock = 1
init_timeline(&immediate, 0, HOST, NULL)
immediate.passed = UINT64_MAX

cdef Timeline legacy_timelines[MAX_DEVICES]
cdef Timeline device_timelines[MAX_DEVICES]
cdef int ordinal
for ordinal in range(MAX_DEVICES):
    init_timeline(&legacy_timelines[ordinal], 0, ordinal, CU_STREAM_LEGACY)
    init_timeline(&device_timelines[ordinal], NO_HANDLE, ordinal, NULL)

cdef uint64_t threads_seen = 0
cdef Table published
cdef Lock published_lock
guard_across_fork(&published_lock)


cdef void init_timeline(Timeline* timeline, int flags, int device, CUstream handle) noexcept nogil:
    """Set up a timeline whose memory is all zeros."""
    timeline.flags = flags
    timeline.device = device
    timeline.handle = handle
    timeline.gate = timeline
    timeline.references = 1
    timeline.last_epoch = UINT64_MAX


cdef Timeline* new_timeline(int flags, int device, CUstream handle, uint64_t id) noexcept nogil:
    """Return a timeline with one reference, or NULL if malloc fails."""
    cdef Timeline* timeline = <Timeline*>calloc(1, sizeof(Timeline))
    if timeline != NULL:
        init_timeline(timeline, flags | COUNTED, device, handle)
        timeline.id = id
    return timeline


cdef Timeline* legacy_timeline(int device) noexcept nogil:
    return &legacy_timelines[device]


cdef Timeline* device_timeline(int device) noexcept nogil:
    """The timeline of all streams of a device, for a free that names none."""
    return &device_timelines[device]


cdef void publish(Timeline* timeline, size_t key) noexcept nogil:
    """Have `find_published(key)` give this timeline while it lives, in place of any other."""
    lock(&published_lock)
    cdef Entry* older = table_find(&published, key)
    if older != NULL:
        table_remove(&published, older)
    timeline.entry.key = key
    table_insert(&published, &timeline.entry)
    unlock(&published_lock)


cdef void publish_beside(Timeline* timeline, size_t key) noexcept nogil:
    """Like `publish`, but other timelines with that key stay."""
    lock(&published_lock)
    timeline.entry.key = key
    table_insert(&published, &timeline.entry)
    unlock(&published_lock)


cdef void unpublish(Timeline* timeline) noexcept nogil:
    lock(&published_lock)
    table_remove(&published, &timeline.entry)
    unlock(&published_lock)


cdef Timeline* find_published(size_t key) noexcept nogil:
    """Return a new reference to the timeline published under `key`, or NULL."""
    lock(&published_lock)
    cdef Timeline* timeline = <Timeline*>table_find(&published, key)
    if timeline != NULL and not increment_unless_zero(&timeline.references):
        timeline = NULL
    unlock(&published_lock)
    return timeline


cdef void destroy_timeline(Timeline* timeline) noexcept nogil:
    unpublish(timeline)
    cdef int index
    for index in range(FENCES):
        if timeline.fences[index].event != NULL:
            cuda.cuEventDestroy(timeline.fences[index].event)
    if timeline.flags & OWNS_HANDLE and timeline.handle != NULL:
        cuda.cuStreamDestroy(timeline.handle)
    free(timeline)


cdef void signal(Timeline* timeline) noexcept nogil:
    """Pass every epoch of a manual timeline. It makes no driver call."""
    store(&timeline.passed, UINT64_MAX)
    fetch_add(&graphs_gone, 1)


cdef uint64_t this_thread() noexcept nogil:
    """A number from 1 that, unlike a pthread_t, no later thread gets again."""
    global cym_thread_number
    if cym_thread_number == 0:
        cym_thread_number = fetch_add(&threads_seen, 1) + 1
    return cym_thread_number
