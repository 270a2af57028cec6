"""The one thread that hears of finished work, lets go of what that work needed, and wakes its waiters."""

from __future__ import annotations

import itertools
import threading
from concurrent.futures import Future

from cymempool._base.errors import Error
from cymempool._driver import completion
from cymempool._driver.stream import Stream
from cymempool._driver.transfer import is_capturing

_tokens = itertools.count()
_pending: dict[int, tuple[Future[None], object]] = {}
_starting = threading.Lock()
_thread: threading.Thread | None = None


def new_signal() -> Future[None]:
    """A future that no waiter's cancellation can cancel."""
    signal: Future[None] = Future()
    signal.set_running_or_notify_cancel()
    return signal


def signal_when_done(stream: Stream, signal: Future[None], kept: object = None) -> Future[None]:
    """Hold `kept` until the stream's work so far has finished, then set `signal`, with any device error."""
    token = next(_tokens)
    _pending[token] = signal, kept
    del kept
    try:
        queued = completion.notify(stream, token)
    except Error as error:
        _finish(token, error.with_traceback(None))
    else:
        if not queued:
            _finish(token, None)
        elif _thread is None:
            _start()
    return signal


def keep_until_done(stream: Stream, kept: object) -> None:
    """Hold `kept` for work that nobody waits for. In a capture that is left to the graph's owner."""
    if not is_capturing(stream):
        signal_when_done(stream, new_signal(), kept)


def pending() -> list[tuple[Future[None], object]]:
    """The signals that have yet to be set, each with what it holds."""
    return list(_pending.copy().values())


def block_on(signal: Future[None]) -> None:
    """Wait for a signal, without raising its error."""
    if not signal.done():
        completion.check_usable()
        if threading.current_thread() is _thread:
            raise Error("cannot wait here: this is the thread that would end the wait")
        signal.exception()


def _finish(token: int, error: Error | None) -> None:
    signal = _pending.pop(token)[0]  # what it held goes first, so a waiter finds that memory free
    if error is None:
        signal.set_result(None)
    else:
        signal.set_exception(error)


def _start() -> None:
    global _thread
    with _starting:
        if _thread is None:
            thread = threading.Thread(target=_watch, name="cymempool-watcher", daemon=True)
            _thread = thread
            thread.start()


def _watch() -> None:
    while True:
        for token, error in completion.collect():
            _finish(token, error)
