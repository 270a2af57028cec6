"""Opens a trace file of any supported kind."""

import dataclasses
import gzip
import io
import os
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

from cymempool._base.constants import HOST
from cymempool._base.errors import describe_device
from cymempool._base.sizes import format_size
from cymempool._trace import csv_log
from cymempool._trace.snapshot import read_snapshot
from cymempool._trace.trace import Trace, TraceError

SAMPLE = Path(__file__).with_name("sample.csv.gz")

Progress = Callable[[float], None]  # told what fraction of a job is done

_GZIP_MAGIC = b"\x1f\x8b"


def read_traces(path: str | os.PathLike[str], progress: Progress | None = None) -> list[Trace]:
    """Read a CSV log or a PyTorch snapshot, plain or gzip, and return a trace for each of its devices."""
    try:
        with open(path, "rb") as file:
            traces = _read(Path(path).name, file, progress)
        if not traces:
            raise TraceError("the trace holds no events")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
    return traces


def choose_trace(traces: list[Trace], device: int | None = None) -> Trace:
    """Return the trace of `device`, or else of the GPU with the highest peak, with a note on the others."""
    if device is not None:
        for trace in traces:
            if trace.device in (device, None):
                return trace
        raise TraceError(
            f"{traces[0].name} has no events on {describe_device(device)}, only on {_list(traces)}"
        )
    chosen = max(traces, key=lambda trace: (trace.device != HOST, trace.peak_used))
    if len(traces) == 1:
        return chosen
    note = f"the trace also covers {_list([t for t in traces if t is not chosen])}; choose with --device"
    return dataclasses.replace(chosen, notes=[*chosen.notes, note])


def _list(traces: list[Trace]) -> str:
    return ", ".join(
        f"{describe_device(trace.device or 0)} (peak {format_size(trace.peak_used)})" for trace in traces
    )


def _read(name: str, file: io.BufferedReader, progress: Progress | None) -> list[Trace]:
    size = os.fstat(file.fileno()).st_size
    if size > csv_log.MAX_BYTES:
        raise TraceError(f"the file is over the limit of {csv_log.MAX_BYTES >> 30} GiB")

    def on_block() -> None:
        if progress is not None and size:
            progress(file.tell() / size)

    data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    if data.peek(1).startswith(pickle.PROTO) or name.lower().endswith((".pickle", ".pkl")):
        return read_snapshot(name, cast(IO[bytes], data))
    return csv_log.read_csv_log(name, cast(IO[bytes], data), on_block)
