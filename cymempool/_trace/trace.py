"""A trace in memory, whichever kind of file it came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cymempool._base.errors import Error


class TraceError(Error, ValueError):
    """A file that cannot be read as a trace, or a trace that cannot be used as asked."""


class Origin(NamedTuple):
    """Who asked for a block. Either part is empty where the file does not say."""

    library: str
    site: str


@dataclass(frozen=True, eq=False)
class Trace:
    """The events of one device in order, with each free matched to its allocation."""

    name: str
    device: int | None  # None if the file does not say
    capacity: int | None
    events: NDArray[np.void]  # the fields are those of Event in events.pxd
    origins: list[Origin]
    stream_count: int
    timed: bool  # if not, `time` is the event's position
    has_reserved: bool
    event_count: int  # as the file counts them, without the frees that had to be inferred
    peak_used: int
    peak_index: int  # the first event that reaches the peak
    unmatched_frees: int
    leaked: int
    notes: list[str]  # what was assumed or left out while reading, for the user to see
