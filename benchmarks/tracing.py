"""What recording costs, and how fast a long trace replays.

    python benchmarks/tracing.py [--allocator NAME] [--events N] [--folder DIR]

Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cymempool as cm

TARGETS = {"recording, ns an event": 300, "replay, seconds": 60, "replay, peak host MiB": 1024}
PAIRS = 100_000
REPEATS = 7


def churn(allocator: cm.Allocator, events: int, live: int) -> float:
    """Make `events` allocations and frees of mixed sizes, and return the nanoseconds for each."""
    allocate = allocator.allocate
    held: list[cm.Buffer | None] = [None] * live
    start = time.perf_counter_ns()
    for count in range(events // 2):
        held[count * 7919 % live] = allocate(256 + count * 104_729 % 65_536)
    held.clear()
    return (time.perf_counter_ns() - start) / events


def recording_costs(allocator: cm.Allocator, log: Path) -> dict[str, float]:
    plain, with_stacks, off = [], [], []
    for _ in range(REPEATS):
        off.append(churn(allocator, 2 * PAIRS, live=1))
        for costs, stacks in ((plain, False), (with_stacks, True)):
            log.unlink(missing_ok=True)
            with cm.record_trace(log, stacks=stacks):
                costs.append(churn(allocator, 2 * PAIRS, live=1) - off[-1])
    return {
        "not recording, whole loop, ns an event": statistics.median(off),
        "recording, ns an event": statistics.median(plain),
        "recording with stacks, ns an event": statistics.median(with_stacks),
    }


def replay_costs(log: Path, events: int) -> dict[str, float]:
    with cm.record_trace(log):
        churn(cm.Arena(cm.HOST), events, live=100_000)
    command = [sys.executable, "-m", "cymempool", "replay", str(log), "-m", "host-arena", "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        result = json.loads(job.stdout.read())
        usage = os.wait4(job.pid, 0)[2]
    return {
        "replay, events": result["events"],
        "replay, log MiB": log.stat().st_size / 2**20,
        "replay, seconds": time.perf_counter() - start,
        "replay, peak host MiB": usage.ru_maxrss / 1024,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--allocator", default="host-arena", help="the allocator to record")
    parser.add_argument("--events", type=int, default=10_000_000, help="the length of the long trace")
    parser.add_argument("--folder", help="where to write the logs (default: the temporary folder)")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        log = Path(folder, "log.csv")
        figures = recording_costs(cm.create_allocator(args.allocator), log) | replay_costs(log, args.events)
    for name, figure in figures.items():
        target = f"  (target: under {TARGETS[name]:,})" if name in TARGETS else ""
        print(f"{name:40}{figure:14,.1f}{target}")
    return int(any(figures[name] >= target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
