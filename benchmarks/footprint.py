"""The arena's peak reserved over peak live bytes, in three passes with no limit. It needs no GPU.

Exact passes repeat the trace. In varied ones each size changes by up to 5%. In ragged ones, which have no
target, each allocation changes on its own, so that no two are equal any more.
Exits with status 1 if a target is missed.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

from common import FREED, PASSES, TRACES, Report, Workload, load, varied_passes
from compare.targets import FOOTPRINTS

import cymempool as cm


def footprints(passes: list[Workload], device: int) -> list[float]:
    """Replay the passes on one new arena, and return its footprint so far after each."""
    arena, count = cm.Arena(device), max(passes[0].streams) + 1
    streams = [cm.Stream(device) for _ in range(count)] if count > 1 else [cm.Stream.default(device)]
    figures, peak = [], 0
    for workload in passes:
        held = {}
        for (slot, size), stream in zip(workload.events, workload.streams, strict=True):
            held[slot] = None if size == FREED else arena.allocate(size, streams[stream])
        held.clear()
        peak = max(peak, workload.peak)
        figures.append(arena.stats().peak_reserved / peak)
    for stream in streams:
        stream.synchronize()
    arena.trim_to(0)
    return figures


def compare(workloads: list[Workload], device: int) -> int:
    report = Report()
    kinds = {
        "exact": (lambda workload: PASSES * [workload], FOOTPRINTS["peak_reserved"]),
        "varied": (varied_passes, FOOTPRINTS["varied_peak_reserved"]),
        "ragged": (partial(varied_passes, keep_equal=False), (None, None)),
    }

    def line(text: str, figure: float, most: float | None) -> None:
        report.line(text, f"at most {most:.2f}" if most else "", not most or figure <= most)

    for sizes, (passes_of, (most, most_mean)) in kinds.items():
        finals = []
        for workload in workloads:
            figures = footprints(passes_of(workload), device)
            finals.append(figures[-1])
            line(f"{sizes:6} {workload.name:24} " + " ".join(f"{x:.3f}" for x in figures), finals[-1], most)
        mean = statistics.geometric_mean(finals)
        line(f"{sizes:6} {'geometric mean':24} {mean:17.3f}", mean, most_mean)
    return report.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, metavar="TRACE", help="default: benchmarks/traces")
    parser.add_argument("--device", type=int, default=cm.HOST, help="a GPU's number (default: the host)")
    options = parser.parse_args()
    try:
        return compare([load(path) for path in options.traces or TRACES], options.device)
    except (OSError, ValueError, cm.Error) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
