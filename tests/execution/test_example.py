import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "arguments", [["--host"], pytest.param([], marks=pytest.mark.gpu)], ids=["host", "gpu"]
)
def test_tenants(arguments):
    command = [sys.executable, "-m", "examples.tenants", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)

    assert (done.stderr, done.returncode) == ("", 0)
    assert done.stdout.splitlines() == [
        "small, request 1: 1024",
        "small, request 2: refused, 48 MiB is over its limit",
        "small, request 3: 3072",
        "large, request 1: 1024",
        "large, request 2: 2048",
        "large, request 3: 3072",
    ]
