"""Stops daemon threads at a safe place before exit, for libraries whose C++ destructors call Python to free.

Before 3.14, Python ends a thread that asks for the GIL during exit with pthread_exit(). That aborts the
process if it unwinds a destructor. So such threads get a moment to reach a free, and then stay in it.
They are not stopped in an allocation, where a pool that is stacked on ours may hold its lock.
"""

from posix.unistd cimport pause

from cpython.pythread cimport PyThread_get_thread_ident

import sys
import time

from cymempool._driver.loader import before_exit

cdef double WAIT_SECONDS = 0.1  # what a thread that has gone idle adds to the exit
cdef set threads = set()        # those that have allocated or freed, and have not stopped
cdef long exiting_thread = 0


cdef int note_thread() except -1:
    threads.add(<unsigned long>PyThread_get_thread_ident())
    return 0


cdef int stop_if_exiting() except -1:
    """On any thread but the one that exits, it then never returns."""
    if not exiting_thread or exiting_thread == PyThread_get_thread_ident():
        return note_thread()
    threads.discard(<unsigned long>PyThread_get_thread_ident())
    with nogil:
        while True:
            pause()


def _wait_for_daemons():
    global exiting_thread
    exiting_thread = PyThread_get_thread_ident()
    threads.discard(<unsigned long>exiting_thread)
    deadline = time.monotonic() + WAIT_SECONDS
    while not threads.isdisjoint(sys._current_frames()) and time.monotonic() < deadline:
        time.sleep(0.001)


before_exit.append(_wait_for_daemons)
