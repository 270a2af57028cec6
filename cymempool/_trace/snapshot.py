"""Reads the memory snapshots of `torch.cuda.memory._dump_snapshot`."""

import io
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NoReturn, TypeVar

from cymempool._trace.events import ALLOCATE, FAILURE, FREE, Builder
from cymempool._trace.sites import format_site, is_program_file
from cymempool._trace.trace import Trace, TraceError

MAX_BYTES = 1 << 30
MAX_ENTRIES = 10_000_000
LIBRARY_FRAME = "<library>"  # the file name of a frame that names the library, in snapshots that we wrote

# PyTorch counts a block's requested bytes until the free completes, which may be well after it was asked for.
_KINDS = {"alloc": ALLOCATE, "free_completed": FREE, "oom": FAILURE}
_RESERVED_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

_Record = dict[str, Any]
_T = TypeVar("_T")


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise TraceError(
            f"the pickle refers to {reprlib.repr(f'{module}.{name}')}; "
            "a PyTorch memory snapshot holds plain data only, so it was not loaded"
        )


def read_snapshot(name: str, data: IO[bytes]) -> list[Trace]:
    """Return a trace for each device in the snapshot."""
    snapshot = _load(data)
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot() gives the segments alone.
        snapshot = {"segments": snapshot}
    try:
        segments = defaultdict(list)
        for segment in _field(snapshot, "segments", list):
            segments[_field(segment, "device", int)].append(segment)
        histories = dict(enumerate(_field(snapshot, "device_traces", list, [])))
        blocks = (_field(segment, "blocks", list) for segment in _field(snapshot, "segments", list))
        if sum(map(len, histories.values())) + sum(map(len, blocks)) > MAX_ENTRIES:
            raise TraceError(f"the snapshot is over the limit of {MAX_ENTRIES:,} entries")
        traces = [
            _read_device(name, device, segments[device], histories.get(device, []))
            for device in sorted({*segments, *histories})
        ]
    except TraceError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise TraceError(f"not a PyTorch memory snapshot: {error}") from None
    return [trace for trace in traces if trace.event_count]


def _load(data: IO[bytes]) -> object:
    content = io.BytesIO()
    while block := data.read(1 << 20):
        if content.tell() + len(block) > MAX_BYTES:
            raise TraceError(f"the snapshot is over the limit of {MAX_BYTES >> 30} GiB, uncompressed")
        content.write(block)
    content.seek(0)
    try:
        return _DataUnpickler(content).load()
    except TraceError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise TraceError(f"the pickle is damaged ({type(error).__name__}: {error})") from None


def _read_device(name: str, device: int, segments: list[_Record], history: list[_Record]) -> Trace:
    builder = Builder()
    # The segments describe the end, so the start is found by undoing the history.
    reserved = sum(_field(segment, "total_size", int) for segment in segments)
    reserved -= sum(map(_reserved_change, history))
    builder.set_reserved(None, max(reserved, 0))

    notes = []
    earlier = list(_blocks_from_before(segments, history))
    for address, size, stream, record in earlier:
        builder.add(ALLOCATE, address, size, stream, _origin(record), 0)
    if not history:
        notes.append("the snapshot has no history, so this is only what was live when it was taken")
    elif earlier:
        notes.append(f"blocks older than the history: {len(earlier):,}; they count as allocated at its start")

    timed = bool(history) and all("time_us" in entry for entry in history)
    start = _field(history[0], "time_us", int) if timed else 0
    elapsed = 0.0
    for entry in history:
        if change := _reserved_change(entry):
            reserved += change
            builder.set_reserved(None, max(reserved, 0))
        elif (kind := _KINDS.get(entry["action"])) is not None:
            elapsed = max(elapsed, (_field(entry, "time_us", int, 0) - start) * 1e-6)
            address = 0 if kind == FAILURE else _field(entry, "addr", int)
            size, stream = _field(entry, "size", int), _field(entry, "stream", int)
            builder.add(kind, address, size, stream, ("", "") if kind == FREE else _origin(entry), elapsed)
    return builder.finish(name, device, timed, notes)


def _blocks_from_before(
    segments: list[_Record], history: list[_Record]
) -> Iterator[tuple[int, int, int, _Record]]:
    """Yield the address, size, stream and record of each block whose allocation the history lacks."""
    seen = set()
    for entry in history:
        kind = _KINDS.get(entry["action"])
        if kind in (ALLOCATE, FREE) and (address := _field(entry, "addr", int)) not in seen:
            seen.add(address)
            if kind == FREE:  # Its frames may be those of the free, so they are not used.
                yield address, _field(entry, "size", int), _field(entry, "stream", int), {}
    for segment in segments:
        address = _field(segment, "address", int)
        for block in segment["blocks"]:
            size = _field(block, "size", int)
            if _field(block, "state", str) != "inactive" and address not in seen:
                yield (
                    address,
                    _field(block, "requested_size", int, size),
                    _field(segment, "stream", int),
                    block,
                )
            address += size


def _reserved_change(entry: _Record) -> int:
    sign = _RESERVED_SIGNS.get(_field(entry, "action", str))
    return sign * _field(entry, "size", int) if sign else 0


def _origin(record: _Record) -> tuple[str, str]:
    frames = _field(record, "frames", list, [])
    library = "torch"
    if frames and _field(frames[-1], "filename", str) == LIBRARY_FRAME:
        library, frames = _field(frames[-1], "name", str), frames[:-1]
    ranks = [_rank(frame.get("filename") if isinstance(frame, dict) else None) for frame in frames]
    if not any(ranks):
        return library, ""
    frame = frames[ranks.index(max(ranks))]  # the innermost of the best
    return library, format_site(frame["filename"], _field(frame, "line", int), _field(frame, "name", str))


def _rank(filename: object) -> int:
    """How well a frame in this file serves as a call site: 0 for C++, 1 for a package, 2 for the program."""
    if not isinstance(filename, str):
        raise ValueError("a frame has no file name")
    if not (filename.endswith(".py") or filename.startswith("<")):
        return 0
    return 2 if is_program_file(filename) else 1


def _field(record: object, key: str, kind: type[_T], default: _T | None = None) -> _T:
    value = record.get(key, default) if isinstance(record, dict) else None
    if value is None:
        raise ValueError(f"{key!r} is missing from {reprlib.repr(record)}")
    if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
        raise ValueError(f"{key!r} cannot be {reprlib.repr(value)}")
    return value
