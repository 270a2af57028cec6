"""Runs a command on the simulated driver."""

import argparse
import os
import signal

from codegen.errors import HeaderError
from tests.simdriver.build import BuildError
from tests.simdriver.launch import environment


def main() -> None:
    """Replace this process with the command."""
    parser = argparse.ArgumentParser(prog="python -m tests.simdriver", description=__doc__)
    parser.add_argument("--devices", type=int, metavar="N", help="how many devices (default: 2)")
    parser.add_argument("--memory", metavar="SIZE", help="of each device (default: 4GiB)")
    parser.add_argument(
        "--driver-version",
        type=int,
        metavar="V",
        help="12020 for 12.2 (default: at least 13000)",
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="what to run, after --")
    settings = vars(parser.parse_args())
    command = settings.pop("command")
    try:
        variables = environment(**settings)
    except ValueError as error:
        parser.error(str(error))
    except (BuildError, HeaderError) as error:
        parser.exit(1, f"{error}\n")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        parser.exit(127, f"cannot run {command[0]}: {error.strerror}\n")


if __name__ == "__main__":
    main()
