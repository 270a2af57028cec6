"""The result of scheduled work."""

from __future__ import annotations

import weakref
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from cymempool._execution.job import Job, Outcome, refuse_inside_op, suspend_until
from cymempool._execution.run import Run
from cymempool._execution.watcher import block_on, new_signal

T = TypeVar("T")


class DeviceFuture(Generic[T]):
    """Work that `DeviceOp.schedule` has submitted. Await it, or call `result`.

    Dropping it stops nothing, and its memory is kept until the device is done.
    """

    __slots__ = ("__weakref__", "_finished", "_outcome", "_run")
    _finished: Future[None]
    _outcome: Outcome[T]
    _run: weakref.ref[Run]

    def __init__(self) -> None:
        raise TypeError("a DeviceFuture comes from DeviceOp.schedule()")

    def done(self) -> bool:
        """Whether the work has finished or failed."""
        return self._finished.done()

    def result(self) -> T:
        """Wait for the work, then return the op's value or raise its error."""
        refuse_inside_op("DeviceFuture.result()")
        block_on(self._finished)
        self._finished.result()
        return self._outcome.get()

    def __await__(self) -> Generator[Any, None, T]:
        refuse_inside_op("await")
        yield from suspend_until(self._finished)
        return self.result()

    def __del__(self) -> None:
        run = self._run() if hasattr(self, "_run") else None
        if run is not None:
            run.abandoned = True

    def __repr__(self) -> str:
        return f"<DeviceFuture {'done' if self.done() else 'pending'}>"


def submit(job: Job[T]) -> DeviceFuture[T]:
    """Start a job, and return its future."""
    future: DeviceFuture[T] = DeviceFuture.__new__(DeviceFuture)
    finished = new_signal()
    future._finished, future._outcome, future._run = finished, job.outcome, weakref.ref(job.run)
    job.submit_detached(lambda: job.finish(finished))
    if not isinstance(job.outcome.error, Exception | None):  # such as KeyboardInterrupt
        job.outcome.get()
    return future
