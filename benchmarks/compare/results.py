"""What a run measured, as it is kept in JSON."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

ARENA, MEMPOOL, HOST_ARENA, FLOOR = "Arena", "MemPool", "Host arena", "Floor"
SLABS, BASELINE = "Slabs", "Baseline"
CUPY, PYTORCH, EXPANDABLE = "CuPy", "PyTorch", "PyTorch expandable"
NOT_PEERS = (ARENA, BASELINE, SLABS, MEMPOOL, HOST_ARENA, FLOOR)
CAPTURE_CHECK = "cuStreamIsCapturing"

PAIR = "1 MiB pair"
STREAM_KINDS = ("default", "own", "foreign")
THREADS = 8
THREADS_TRACE = "llama_generate's start"

Figures = dict[str, list[float]]  # every repeat, by measure


def on_stream(workload: str, kind: str) -> str:
    return workload if kind == "default" else f"{workload}, {kind} stream"


def on_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


@dataclass
class Results:
    """Times are in ns, and footprints are over the workload's peak live bytes."""

    machine: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # by allocator, in the order of the table
    traces: dict[str, dict[str, int]] = field(default_factory=dict)  # the recorded workloads
    python: dict[str, dict[str, Figures]] = field(default_factory=dict)  # by workload, then allocator
    c_table: dict[str, dict[str, Figures]] = field(default_factory=dict)  # the same
    timer_ns: float | None = None
    gaps: list[dict[str, str]] = field(default_factory=list)  # allocator, work and reason
    seconds: dict[str, float] = field(default_factory=dict)  # that each part of the run took
    traces_only: bool = False  # Then the other work was not asked for, and its targets are not checked.

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            results = cls(**json.loads(path.read_text()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a comparison: {error}") from None
        if not results.traces:
            raise ValueError(f"{path} does not hold a comparison: it names no trace")
        return results

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    def add(self, workload: str, allocator: str, figures: Figures | None, section: str = "python") -> None:
        for measure, samples in (figures or {}).items():
            kept = getattr(self, section).setdefault(workload, {}).setdefault(allocator, {})
            kept.setdefault(measure, []).extend(round(sample, 4) for sample in samples)

    def samples(self, workload: str, allocator: str, measure: str, section: str = "python") -> list[float]:
        figures: dict[str, Any] = getattr(self, section).get(workload, {}).get(allocator, {})
        return list(figures.get(measure, ()))

    def median(self, workload: str, allocator: str, measure: str, section: str = "python") -> float:
        """NaN if there is no such figure, so that no comparison with it holds."""
        return statistics.median(self.samples(workload, allocator, measure, section) or [math.nan])

    def mean(self, allocator: str, measure: str) -> float:
        """The geometric mean over the traces, or NaN if one lacks the figure."""
        return statistics.geometric_mean(self.median(trace, allocator, measure) for trace in self.traces)

    def best_peer(self, workload: str, measure: str) -> tuple[float, str]:
        peers = (name for name in self.versions if name not in NOT_PEERS)
        figures = [(self.median(workload, name, measure), name) for name in peers]
        return min((each for each in figures if not math.isnan(each[0])), default=(math.nan, "no peer"))
