# Asking any kind of timeline how far it has come, and waiting for what is pending.

from libc.stdint cimport uint64_t

from cymempool._streams.timeline cimport Pending, Timeline


# How seldom a group with many members is polled: see `poll_group`.
cdef enum:
    EAGER = 0
    BEFORE_GROWTH = 1
    IN_A_DRAIN = 10
    ROUTINE = 200
    # For a thread that the program knows nothing of:
    QUERIES_ONLY = -1  # Record no fence, but find out whether a stream is idle.
    NO_DRIVER = -2     # Go by what is known already.

# Among the questions of one poll, one no from a timeline does for all.
cdef struct Poll:
    uint64_t round
    int thrift

# Naps that share one deadline.
cdef struct Wait:
    double seconds
    double deadline
    double graph_deadline  # 0 until only graphs are left to wait for
    int microseconds       # of the next nap
    bint follows_legacy    # A wait for a device begins only once its legacy stream has caught up.


cdef Poll new_poll(int thrift) noexcept nogil
cdef bint has_passed(Timeline* timeline, uint64_t epoch, Poll poll) noexcept nogil
cdef Pending pending_on(Timeline* timeline) noexcept nogil
cdef bint start_device_wait(int device) noexcept nogil
cdef Wait new_wait(double seconds) noexcept nogil
cdef bint wait_a_little(Wait* wait, Pending pending) noexcept nogil
cdef bint wait_until_passed(Timeline* timeline, uint64_t epoch, Wait* wait) noexcept nogil
