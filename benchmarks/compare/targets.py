"""The targets, checked against a run. One whose figures are missing is not met."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from compare.results import (
    ARENA,
    BASELINE,
    CUPY,
    EXPANDABLE,
    FLOOR,
    HOST_ARENA,
    PAIR,
    PYTORCH,
    SLABS,
    STREAM_KINDS,
    Results,
)

OVER_FASTEST_PEER, MEAN_OVER_FASTEST_PEER, PAIR_OVER_FASTEST_PEER = 5, 7, 6
HOST_OVER_FLOOR = 2
C_TABLE_NS = 40
TOLERANCE = 0.01
FOOTPRINTS = {"peak_reserved": (1.10, 1.04), "varied_peak_reserved": (1.12, 1.06)}  # on each, and the mean
COLD_OVER_BASELINE = 0.65
# The cold pass of commit a63d71c over CuPy's, in one run on an H100. It stands in for a baseline's build.
STATED_BASELINE = {
    "gpt2_train": 1.354,
    "resnet_train": 1.177,
    "llama_generate": 0.191,
    "cupy_tables": 0.865,
    "two_towers_train": 0.631,
}
MEAN = "geometric mean"


class Check(NamedTuple):
    target: str
    work: str
    measured: str
    met: bool


def check_targets(results: Results) -> list[Check]:
    groups = [_warm, _cold, _footprint, _beside_expandable, _tight, _slabs]
    if not results.traces_only:
        groups += [_pair, _c_table, _limit]
    return [check for group in groups for check in group(results)]


def _over_fastest_peer(results: Results, work: str, least: int) -> tuple[float, Check]:
    theirs, peer = results.best_peer(work, "warm")
    ratio = theirs / results.median(work, ARENA, "warm")
    return ratio, Check(f"{least} times the fastest peer", work, f"{ratio:.2f} times {peer}", ratio >= least)


def _warm(results: Results) -> Iterator[Check]:
    each = [_over_fastest_peer(results, work, OVER_FASTEST_PEER) for work in results.traces]
    yield from (check for _, check in each)
    mean, least = statistics.geometric_mean(ratio for ratio, _ in each), MEAN_OVER_FASTEST_PEER
    yield Check(f"{least} times the fastest peer", MEAN, f"{mean:.2f} times", mean >= least)


def _pair(results: Results) -> Iterator[Check]:
    yield _over_fastest_peer(results, PAIR, PAIR_OVER_FASTEST_PEER)[1]
    ratio = results.median(PAIR, HOST_ARENA, "warm") / results.median(PAIR, FLOOR, "warm")
    target = f"Host arena within {HOST_OVER_FLOOR} times the floor"
    yield Check(target, PAIR, f"{ratio:.2f} times", ratio <= HOST_OVER_FLOOR)


def _c_table(results: Results) -> Iterator[Check]:
    for kind in STREAM_KINDS:
        works = [name for name, facts in results.traces.items() if kind != "default" or facts["streams"] == 1]
        times = [results.median(work, ARENA, kind, "c_table") for work in (*works, PAIR)]
        measured = (
            "not measured" if any(map(math.isnan, times)) else f"{min(times):.0f} to {max(times):.0f} ns"
        )
        met = all(time <= C_TABLE_NS for time in times)
        yield Check(f"{C_TABLE_NS} ns an event from C", f"each, {kind} stream", measured, met)


def _cold(results: Results) -> Iterator[Check]:
    ours = results.mean(ARENA, "cold")
    ratio = ours / results.mean(CUPY, "cold")
    yield Check(f"Cold pass under {CUPY}'s", MEAN, f"{ratio:.2f} times", ratio < 1)
    if BASELINE in results.versions or any(gap["allocator"] == BASELINE for gap in results.gaps):
        work, ratio = MEAN, ours / results.mean(BASELINE, "cold")
    else:
        work = f"{MEAN} of {len(STATED_BASELINE)} traces, by its stated ratios to {CUPY}"
        ratio = statistics.geometric_mean(
            results.median(trace, ARENA, "cold") / results.median(trace, CUPY, "cold") / stated
            for trace, stated in STATED_BASELINE.items()
        )
    target = f"Cold pass at most {COLD_OVER_BASELINE} of the baseline's"
    yield Check(target, work, f"{ratio:.2f} times", ratio <= COLD_OVER_BASELINE)


def _footprint(results: Results) -> Iterator[Check]:
    for measure, (most, most_mean) in FOOTPRINTS.items():
        title = "Peak reserved" if measure == "peak_reserved" else "With varied sizes,"
        for work in results.traces:
            figure = results.median(work, ARENA, measure)
            yield Check(f"{title} at most {most:.2f}", work, f"{figure:.3f}", figure <= most)
        mean = results.mean(ARENA, measure)
        yield Check(f"{title} at most {most_mean:.2f}", MEAN, f"{mean:.3f}", round(mean, 6) <= most_mean)


def _beside_expandable(results: Results) -> Iterator[Check]:
    for work in results.traces:
        ours, theirs = (results.median(work, name, "cold") for name in (ARENA, EXPANDABLE))
        measured = f"{ours:,.0f} ns against {theirs:,.0f}"
        yield Check(f"Cold pass no slower than {EXPANDABLE}", work, measured, ours <= theirs)
    for work in results.traces:
        ours, theirs = (results.median(work, name, "peak_reserved") for name in (ARENA, EXPANDABLE))
        target = f"Peak reserved within {TOLERANCE} of {EXPANDABLE}"
        yield Check(target, work, f"{ours:.3f} against {theirs:.3f}", ours <= theirs + TOLERANCE)
    ours, theirs = (results.mean(name, "peak_reserved") for name in (ARENA, EXPANDABLE))
    yield Check(f"Peak reserved below {EXPANDABLE}", MEAN, f"{ours:.3f} against {theirs:.3f}", ours < theirs)


def _tight(results: Results) -> Iterator[Check]:
    for work in results.traces:
        ours, theirs = results.median(work, ARENA, "warm_at_limit"), results.median(work, CUPY, "warm")
        target = f"Second pass at the tight limit under {CUPY}'s warm time"
        yield Check(target, work, f"{ours:,.0f} ns against {theirs:,.0f}", ours < theirs)


def _slabs(results: Results) -> Iterator[Check]:
    for work in results.traces:
        ours, theirs = (results.median(work, name, "peak_reserved") for name in (SLABS, PYTORCH))
        target = f"{SLABS} reserve no more than {PYTORCH}"
        yield Check(target, work, f"{ours:.3f} against {theirs:.3f}", ours <= theirs)


def _limit(results: Results) -> Iterator[Check]:
    for work in results.traces:
        ours = results.median(work, ARENA, "smallest_limit")
        theirs, peer = results.best_peer(work, "smallest_limit")
        measured = f"{ours:.3f} against {theirs:.3f} ({peer})"
        met = round(ours - theirs, 4) <= TOLERANCE
        yield Check(f"Smallest limit within {TOLERANCE} of the best peer's", work, measured, met)
