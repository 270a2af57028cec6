"""Recording a trace."""

import atexit
import os
import threading
import warnings
from contextlib import AbstractContextManager

from cymempool._core.allocator import Allocator
from cymempool._trace.logfile import close_log, open_log
from cymempool._trace.recorder import Recorder


def record_trace(
    path: str | os.PathLike[str], allocator: Allocator | None = None, *, stacks: bool = False
) -> AbstractContextManager[None]:
    """Return a context manager that logs allocations, frees and failures to `path`, as a CSV that RMM reads.

    It covers every thread and library, and every allocator unless one is given. With `stacks`, each
    allocation also names the line of the program that asked for it. If a write fails, as on a full disk,
    the log ends there with a `RuntimeWarning` and the job goes on. A file that another recording is
    writing is refused with an `OSError`.
    """
    if allocator is not None and not isinstance(allocator, Allocator):
        raise TypeError(f"allocator must be an Allocator or None, not {type(allocator).__name__}")
    name = os.fsdecode(path)
    if name.lower().endswith((".gz", ".pickle", ".pkl")):
        raise ValueError(
            f"{name} would be misnamed: a trace is written as plain CSV, so end the name in .csv"
        )
    return _Recording(name, allocator, stacks)


class _Recording(AbstractContextManager[None]):
    def __init__(self, path: str, allocator: Allocator | None, stacks: bool) -> None:
        self._path = path
        self._allocator = allocator
        self._stacks = stacks
        self._running: tuple[Recorder, threading.Thread, int] | None = None

    def __enter__(self) -> None:
        if self._running is not None:
            raise RuntimeError(f"already recording to {self._path}")
        descriptor = open_log(self._path)
        try:
            recorder = Recorder(descriptor, self._allocator, self._stacks)
            flusher = threading.Thread(
                target=self._keep_flushing, args=(recorder, descriptor), name="cymempool-trace", daemon=True
            )
            flusher.start()
        except Exception:
            close_log(descriptor)
            raise
        self._running = recorder, flusher, os.getpid()
        atexit.register(self.__exit__)  # This also keeps the recorder alive.
        recorder.start()

    def __exit__(self, *exception: object) -> None:
        if self._running is None:
            return
        recorder, flusher, process = self._running
        if process == os.getpid():  # In a forked child the log is still the parent's.
            recorder.stop()
            flusher.join()
        self._running = None
        atexit.unregister(self.__exit__)

    def _keep_flushing(self, recorder: Recorder, descriptor: int) -> None:
        """The warning comes from this thread, so that it cannot raise in the job even under `-W error`."""
        error = recorder.flush_until_stopped()
        try:
            close_log(descriptor)
        except OSError as late:  # A network file system may say only now that it is full.
            error = error or late.errno or 0
        if error:
            message = f"the trace {self._path} is incomplete: {os.strerror(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
