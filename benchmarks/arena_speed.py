"""The arena's speed and footprint from Python, beside CuPy's pool and the empty-object floor.

    python benchmarks/arena_speed.py

Exits with status 1 if a target is missed.
"""

import sys
from functools import partial

import cupy
from common import Report, build_floor, medians, pairs, replay, workloads

import cymempool as cm

SPEEDUP = 4
FOOTPRINT = {"gpt2_train": 1.10, "resnet_train": 1.10, "llama_generate": 1.10, "cupy_tables": 1.27}


def report_speed(report: Report, name: str, times: dict[str, float]) -> None:
    speedup = times["CuPy"] / times["Arena"]
    figures = ", ".join(f"{allocator} {time:.0f}" for allocator, time in times.items())
    report.line(f"{name}: {figures}; {speedup:.1f} times CuPy", f"{SPEEDUP} times", speedup >= SPEEDUP)


def main() -> int:
    report, floor = Report(), build_floor()
    cupy.cuda.Device(0).synchronize()
    for workload in workloads():
        arena, pool = cm.Arena(0), cupy.cuda.MemoryPool()
        calls = {"Arena": arena.allocate, "CuPy": pool.malloc, "floor": floor.allocate}
        runs = {name: partial(replay, call, workload.events) for name, call in calls.items()}
        cold = ", ".join(f"{name} {runs[name]():.0f}" for name in ("Arena", "CuPy"))
        report_speed(report, f"{workload.name}, ns an event", medians(runs))
        report.line(f"  first pass: {cold}")
        ours, theirs = arena.stats().peak_reserved / workload.peak, pool.total_bytes() / workload.peak
        most = FOOTPRINT[workload.name]
        report.line(
            f"  peak reserved over peak live: Arena {ours:.3f}, CuPy {theirs:.3f}", f"{most}", ours <= most
        )
        arena.trim_to(0)
        pool.free_all_blocks()

    calls = {"Arena": cm.Arena(0).allocate, "CuPy": cupy.cuda.MemoryPool().malloc, "floor": floor.allocate}
    report_speed(
        report, "1 MiB, ns a pair", medians({name: partial(pairs, call) for name, call in calls.items()})
    )
    return report.missed


if __name__ == "__main__":
    sys.exit(main())
