"""The `cymempool` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cymempool._base.constants import VERSION
from cymempool._base.errors import Error
from cymempool._cli.errors import FAILED, WRONG_CALL, UsageError, say

_COMMANDS = {
    "info": "show the header, driver, devices, features and named allocators",
    "replay": "replay an allocation trace on one or more allocators",
    "perftest": "time copies between two allocators' buffers, or allocation itself",
    "run": "run a Python program with all its GPU libraries on one pool",
    "report": "say why a job ran out of memory and who held it, from a trace or a running process",
    "top": "show the memory of each of your processes that uses cymempool",
    "prepare": "compile the bridges to PyTorch and RMM now, as for an image that will have no compiler",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(argv[0] if argv else None).parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
    except UsageError as error:
        say(str(error))
        return WRONG_CALL
    except BrokenPipeError:
        _settle_output()  # The reader has gone, as `head` does.
        return 128 + signal.SIGPIPE
    except (Error, MemoryError) as error:
        say(str(error) or "out of host memory")
        return FAILED
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        _settle_output()
        return FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _settle_output() -> None:
    """Drop what cannot be written, or Python would complain again when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Only the chosen subcommand is imported, so that none pays for another's dependencies."""
    parser = _Parser(prog="cymempool", description="Stream-ordered CUDA memory pools.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cymempool {VERSION}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        description = f"{purpose[0].upper()}{purpose[1:]}."
        command = commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
