"""What the commands that read a trace share."""

import argparse
import os

from cymempool._base.constants import HOST
from cymempool._cli.terminal import progress_bar
from cymempool._trace.read import read_traces
from cymempool._trace.trace import Trace

TRACE_HELP = "a CSV log from cymempool or RMM, or a PyTorch memory snapshot; plain or gzip"


def device_argument(text: str) -> int:
    if text.lower() in ("host", str(HOST)):
        return HOST
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a device ordinal nor 'host'")
    return int(text)


def load(path: str | os.PathLike[str]) -> list[Trace]:
    with progress_bar("reading") as progress:
        return read_traces(path, progress)
