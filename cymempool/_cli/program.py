"""Runs a script or a module as `python` would, in this process."""

import builtins
import os
import pkgutil
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from cymempool._cli.errors import FAILED


class Program:
    """`words` are the script or module and its arguments. A script that cannot be read raises at once."""

    def __init__(self, words: list[str], is_module: bool) -> None:
        self._words = words
        self._is_module = is_module
        self._path = os.path.abspath(words[0])
        self._source = None
        if not is_module and pkgutil.get_importer(self._path) is None:  # not a folder or a zip file
            self._source = Path(words[0]).read_bytes()

    def run(self) -> int:
        """Return the exit status, unless the program raises `SystemExit`."""
        self._launcher = sys.modules["__main__"]  # kept alive, as its code is still running
        # The module stays `__main__` for good: threads, exit handlers and pickle need it after its last line.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.argv = list(self._words)
        try:
            self._execute(main)
        except SystemExit:
            raise
        except BaseException as error:
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                error.__traceback__ = error.__traceback__.tb_next
            sys.last_value = error  # Its frames stay alive, as they would in Python.
            sys.excepthook(type(error), error, error.__traceback__)
            return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else FAILED
        return 0

    def _execute(self, main: ModuleType) -> None:
        run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
        if self._is_module:
            _put_first_on_path(os.getcwd())
            run_as_main(self._words[0])
        elif self._source is None:
            sys.path[: 0 if sys.flags.safe_path else 1] = [self._path]  # Even -P adds this one.
            run_as_main("__main__", alter_argv=False)
        else:
            _put_first_on_path(os.path.dirname(os.path.realpath(self._path)))
            main.__file__ = self._path
            main.__loader__ = SourceFileLoader("__main__", self._path)
            exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(main))


def _put_first_on_path(folder: str) -> None:
    """It takes the place of the entry that Python made for our own launcher."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
