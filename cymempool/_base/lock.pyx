"""Waiting for a lock, and keeping locks usable in a forked child."""

from posix.unistd cimport usleep

from cymempool._base.atomic cimport load
from cymempool._base.gil cimport drop_gil


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef enum:
    SPINS = 2000  # about a microsecond: longer than the usual section, far cheaper than losing the GIL
    YIELDS = 50
    NAP_MICROSECONDS = 50


cdef inline bint try_lock(Lock* mutex) noexcept nogil:
    return not load(&mutex.taken) and not exchange(&mutex.taken, 1)


cdef void sleep_until_locked(Lock* mutex) noexcept nogil:
    cdef int yields = 0
    while not try_lock(mutex):
        if yields < YIELDS:
            yields += 1
            sched_yield()
        else:
            usleep(NAP_MICROSECONDS)


cdef void wait_for(Lock* mutex) noexcept nogil:
    cdef int _
    for _ in range(SPINS):
        if try_lock(mutex):
            return
    cdef void* dropped = drop_gil()
    sleep_until_locked(mutex)
    mutex.dropped_gil = dropped


# The head of a ring of locks, and the lock of that ring.
cdef Lock guarded
guarded.previous = guarded.next = &guarded


cdef void guard_across_fork(Lock* mutex) noexcept nogil:
    """Have fork() wait until `mutex` is free. Its holders must take no other lock and call no driver."""
    lock(&guarded)
    mutex.previous = &guarded
    mutex.next = guarded.next
    guarded.next.previous = mutex
    guarded.next = mutex
    unlock(&guarded)


cdef void stop_guarding(Lock* mutex) noexcept nogil:
    lock(&guarded)
    mutex.previous.next = mutex.next
    mutex.next.previous = mutex.previous
    unlock(&guarded)


cdef void before_fork() noexcept nogil:
    sleep_until_locked(&guarded)
    cdef Lock* mutex = guarded.next
    while mutex != &guarded:
        sleep_until_locked(mutex)
        mutex = mutex.next


cdef void after_fork() noexcept nogil:
    cdef Lock* mutex = guarded.next
    while mutex != &guarded:
        unlock(mutex)
        mutex = mutex.next
    unlock(&guarded)


if pthread_atfork(before_fork, after_fork, after_fork):
    raise MemoryError("cannot register the fork handlers")
