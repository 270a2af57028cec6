"""Exit statuses, and the one-line messages that go with them."""

import sys

FAILED = 1
WRONG_CALL = 2


class UsageError(Exception):
    """The command was called wrongly."""


def say(message: str) -> None:
    """Write one line to stderr, whatever `message` holds."""
    line = "".join(character if character.isprintable() else " " for character in message)
    print(f"cymempool: {line}", file=sys.stderr)
