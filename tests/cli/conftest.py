import json
from typing import NamedTuple

import pytest

from cymempool._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def fails(self, status, message):
        assert (self.status, self.out) == (status, "")
        assert len(self.err.splitlines()) == 1
        assert message in self.err


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
