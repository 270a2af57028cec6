"""One process for each allocator, so that none can disturb another and a crash loses only its own figures."""

import gc
import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PATIENCE = 60  # seconds for one answer
PATIENCE_TO_LOAD = 300  # PyTorch's bridge is compiled at its first use.


class WorkerError(Exception):
    """A worker could not do what it was asked."""


class Worker:
    """A process that holds one object, and calls its methods. It imports first from `path`, if given."""

    def __init__(self, path: Path | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        our_path = sys.path
        sys.path = [str(path), *our_path] if path else our_path  # The process starts with a copy of it.
        try:
            self._process.start()
        finally:
            sys.path = our_path
        theirs.close()

    def load(self, make: Callable[..., object], *arguments: object) -> None:
        """Make the object, in the worker."""
        self._exchange((make, arguments), PATIENCE_TO_LOAD)

    def ask(self, method: str, *arguments: object) -> Any:
        return self._exchange((method, arguments), PATIENCE)

    def stop(self) -> None:
        self._process.kill()

    def _exchange(self, message: object, patience: float) -> Any:
        try:
            self._connection.send(message)
            if not self._connection.poll(patience):
                self.stop()
                raise WorkerError(f"stopped after {patience} s without an answer")
            failure, answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if failure:
            raise WorkerError(failure)
        return answer


def _serve(connection: Connection) -> None:
    held = None
    while True:
        reply: tuple[str, Any] = ("", None)
        try:
            call, arguments = connection.recv()
            if held is None:
                held = call(*arguments)
            else:
                reply = "", getattr(held, call)(*arguments)
        except Exception as error:
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}", None
        gc.collect()  # A failure's traceback may hold a pool.
        connection.send(reply)
