"""Writes a report file, in the format that its name asks for."""

import os
from collections.abc import Callable
from pathlib import Path

from cymempool._trace.page import render_page
from cymempool._trace.plot import render_plot
from cymempool._trace.trace import Trace
from cymempool._trace.viewer import render_snapshot

_RENDERERS: dict[str, Callable[[Trace], bytes]] = {
    ".html": lambda trace: render_page(trace).encode(errors="replace"),
    ".png": lambda trace: render_plot(trace, "png"),
    ".svg": lambda trace: render_plot(trace, "svg"),
    ".pickle": render_snapshot,
}


def report_path(name: str | os.PathLike[str]) -> Path:
    """Return `name` as a path, or raise ValueError if it does not end like a report file."""
    path = Path(name)
    if path.suffix.lower() not in _RENDERERS:
        raise ValueError(f"cannot tell what to write to {path}: end the name in {', '.join(_RENDERERS)}")
    return path


def write_report(trace: Trace, name: str | os.PathLike[str]) -> None:
    path = report_path(name)
    path.write_bytes(_RENDERERS[path.suffix.lower()](trace))
