"""Other processes: Python, for what only a fresh interpreter shows, and the C compiler."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_python(source, *, env=None):
    prelude = "import cymempool as cm\nfrom tests.support import driver\n"
    options = ["-X", "faulthandler", "-W", "ignore::DeprecationWarning"]  # fork() with threads warns
    return subprocess.Popen(
        [sys.executable, *options, "-c", prelude + textwrap.dedent(source)],
        cwd=ROOT,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, *, quiet=True):
    """Return stdout and stderr of a process that must succeed and, if `quiet`, print no error."""
    try:
        output, errors = process.communicate(timeout=100)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output}\n{errors}"
    assert not (quiet and errors), errors
    return output, errors


def run_python(source, *, env=None):
    """Run `source`, with `cm` and `driver` imported, and return what it prints."""
    return finish(start_python(source, env=env))[0]


def compile_c(source, output, *flags):
    subprocess.run(["cc", "-xc", "-", "-o", output, *flags], input=source, text=True, check=True)
    return output


def without_bridge(cache):
    """An environment with no compiler, and with an empty folder as the cache of bridges."""
    return os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(cache)}
