# A timeline answers one question about a stream, a group of streams or a captured graph: has the work that
# was queued by some moment finished? An epoch names the moment. All timelines share one clock, so reading it
# costs no driver call, and an epoch means the same on each of them.

from libc.stdint cimport UINT64_MAX, uint64_t

from cymempool._base.atomic cimport fetch_add, load
from cymempool._base.lock cimport Lock
from cymempool._base.table cimport Entry
from cymempool._driver.cuda cimport CU_STREAM_LEGACY, CUevent, CUstream
from cymempool._driver.device cimport HOST, MAX_DEVICES


cdef enum:
    COUNTED = 1       # It is freed with its last reference. The others live as long as the process.
    OWNS_HANDLE = 2   # The stream is destroyed with the timeline.
    CAN_CAPTURE = 4   # Any stream but a legacy one.
    FOREIGN = 8       # The handle may be dead, so it is used only during a call that names the stream.
    PER_THREAD = 16   # The handle means this stream on one thread only.
    NO_HANDLE = 32    # No event can be recorded, so only a wait for the whole device passes its epochs.
    MANUAL = 64       # Every epoch passes at `signal`, as when a captured graph is gone.
    GROUP = 128       # It is the first field of a `Group`.
    UNSTABLE = FOREIGN | PER_THREAD

    FENCES = 4

# What stands between freed memory and its reuse: a set of these bits, and of those of `pending_device`.
ctypedef uint64_t Pending

cdef enum:
    PENDING_GRAPH = 1  # a graph that is still alive
    PENDING_WORK = 2   # work that will finish with no further call from anyone

# An event that passes once the work of `epoch` and all earlier ones has finished.
cdef struct Fence:
    CUevent event
    uint64_t epoch

# The uint64_t fields after `id` are atomic.
cdef struct Timeline "cym_timeline":
    Entry entry
    int flags
    int device
    CUstream handle
    Timeline* gate       # must pass before a block freed here goes elsewhere: itself, or a library's group
    uint64_t id          # FOREIGN: the driver's id, or 0. PER_THREAD: the thread. A graph: the capture.
    uint64_t references
    uint64_t passed
    uint64_t last_epoch  # after which a closed stream has no work; UINT64_MAX while it is open
    uint64_t fenced      # the newest epoch that has a fence
    uint64_t unfenced    # the epoch of a fence that could not be recorded, until a later one is; else 0
    uint64_t pooled      # the epoch of the newest free into a driver pool
    uint64_t polled      # the last round in which `has_passed` said no
    uint64_t groups      # a bit for each group that it is a member of
    uint64_t later_id    # FOREIGN with no id: that of a stream made while this one was alive
    uint64_t announcement  # a graph: the number of its stream's announced capture, or 0
    Lock lock            # protects the rest, and is held while the handle is used
    bint is_nonblocking  # known not to synchronize with the legacy stream
    int fence_count
    Fence fences[FENCES]  # oldest first; events past `fence_count` are spare


cdef Timeline immediate  # the host stream and SYNC, on which every epoch has passed
cdef uint64_t clock
cdef uint64_t graphs_gone  # counts the calls of `signal`, so that what waits for one need not be polled
cdef uint64_t device_passed[MAX_DEVICES + 1]  # by device - HOST: the epoch of the last wait for the device

cdef void init_timeline(Timeline* timeline, int flags, int device, CUstream handle) noexcept nogil
cdef Timeline* new_timeline(int flags, int device, CUstream handle, uint64_t id) noexcept nogil
cdef Timeline* legacy_timeline(int device) noexcept nogil
cdef Timeline* device_timeline(int device) noexcept nogil
cdef void publish(Timeline* timeline, size_t key) noexcept nogil
cdef void publish_beside(Timeline* timeline, size_t key) noexcept nogil
cdef void unpublish(Timeline* timeline) noexcept nogil
cdef Timeline* find_published(size_t key) noexcept nogil
cdef void destroy_timeline(Timeline* timeline) noexcept nogil
cdef void signal(Timeline* timeline) noexcept nogil
cdef uint64_t this_thread() noexcept nogil


cdef inline Timeline* retain(Timeline* timeline) noexcept nogil:
    if timeline.flags & COUNTED:
        fetch_add(&timeline.references, 1)
    return timeline


cdef inline void release(Timeline* timeline) noexcept nogil:
    if timeline.flags & COUNTED and fetch_add(&timeline.references, -1) == 1:
        destroy_timeline(timeline)


cdef inline uint64_t current_epoch() noexcept nogil:
    """Name this moment. Call `fence_at_free` before the stream's owner gets control back."""
    return load(&clock)


cdef inline uint64_t end_epoch() noexcept nogil:
    """Return the current epoch, and start the next. Whatever then proves a stream idle passes that epoch."""
    return fetch_add(&clock, 1)


cdef inline bint is_closed(Timeline* timeline) noexcept nogil:
    return load(&timeline.last_epoch) != UINT64_MAX


cdef inline uint64_t passed_epoch(Timeline* timeline) noexcept nogil:
    """The newest epoch that is known to have passed, with no driver call."""
    cdef uint64_t passed = load(&timeline.passed)
    if not timeline.flags & MANUAL:
        passed = max(passed, load(&device_passed[timeline.device - HOST]))
    return UINT64_MAX if passed >= load(&timeline.last_epoch) else passed


cdef inline Pending pending_device(int device) noexcept nogil:
    """Streams of this device cannot be fenced. Two of the last devices share a bit with the first."""
    return <Pending>4 << device % 62


cdef inline bint is_another_threads(Timeline* timeline) noexcept nogil:
    return timeline.flags & PER_THREAD and timeline.id != this_thread()


cdef inline CUstream usable_handle(Timeline* timeline) noexcept nogil:
    """A stream that runs after the timeline's work. Only the legacy one does for another thread's."""
    return CU_STREAM_LEGACY if is_another_threads(timeline) else timeline.handle
