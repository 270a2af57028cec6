"""Runs commands as a user with no CUDA settings would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_UNSET = ("CUDA_HOME", "CUDA_PATH", "CYMEMPOOL_CUDA_INCLUDE", "PYTHONPATH")


def run(*command, cwd, succeeds=True, **settings):
    """Return a command's output and errors together. Builds are unoptimised, to be quick."""
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment | {"CFLAGS": "-O0"} | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout
