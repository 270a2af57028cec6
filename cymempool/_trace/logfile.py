"""The file of a recording. It is locked, since two recordings would write over each other's rows."""

import contextlib
import errno
import fcntl
import os
import stat

_locked: set[int] = set()


def open_log(path: str) -> int:
    """Return a descriptor for `close_log`. A file is emptied, unless it is in use."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            _lock(descriptor, path)
            os.ftruncate(descriptor, 0)
    except BaseException:
        close_log(descriptor)
        raise
    return descriptor


def close_log(descriptor: int) -> None:
    try:
        if descriptor in _locked:
            _locked.remove(descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was just forked may still share it.
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        reason = "another recording is writing this file; give each its own"
        raise OSError(errno.EBUSY, reason, path) from None
    except OSError:  # Some cluster file systems have no locks, and a log is still worth having there.
        return
    _locked.add(descriptor)


def _leave_locks_to_parent() -> None:
    """Otherwise a worker that outlives a killed job would keep the next run from its file."""
    while _locked:
        with contextlib.suppress(OSError):
            os.close(_locked.pop())


os.register_at_fork(after_in_child=_leave_locks_to_parent)
