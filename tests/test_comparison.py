"""The parts of the benchmarks that time nothing: their search, targets, output and workers."""

import importlib
import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.processes import ROOT

sys.path.append(str(ROOT / "benchmarks"))

import footprint
import frameworks
from common import FREED, MiB, Report, Workload, varied_passes
from compare import limits, loops, workloads
from compare.results import (
    ARENA,
    BASELINE,
    CUPY,
    EXPANDABLE,
    FLOOR,
    HOST_ARENA,
    MEMPOOL,
    PAIR,
    PYTORCH,
    SLABS,
    Results,
)
from compare.targets import MEAN, STATED_BASELINE, check_targets
from compare.turns import Turns
from torch_turns import ALLOCATORS, Turn
from worker import Worker, WorkerError

import cymempool as cm

PEAK = 1 << 30


@pytest.fixture
def results():
    """A made-up run that meets every target with little to spare."""
    run = Results({"GPU": "no GPU", "CUDA": "13.0", "Python": "3.12"}, timer_ns=100)
    run.versions = dict.fromkeys(
        (ARENA, BASELINE, SLABS, MEMPOOL, CUPY, PYTORCH, EXPANDABLE, HOST_ARENA, FLOOR), ""
    )
    run.traces = {name: {"streams": 1} for name in STATED_BASELINE}
    for work in (*run.traces, PAIR):
        for name, warm in ((ARENA, 100), (MEMPOOL, 1), (CUPY, 701), (EXPANDABLE, 900), (FLOOR, 40)):
            run.add(work, name, {"warm": [warm], "cold": [1000 if name == ARENA else 1001]})
        run.add(work, ARENA, {"default": [40], "own": [40], "foreign": [40]}, "c_table")
    for work in run.traces:
        run.add(work, ARENA, {"peak_reserved": [1.04], "varied_peak_reserved": [1.06]})
        run.add(work, ARENA, {"smallest_limit": [1.015], "warm_at_limit": [700]})
        run.add(work, EXPANDABLE, {"peak_reserved": [1.1], "smallest_limit": [1.005]})
        run.add(work, BASELINE, {"cold": [1540]})
        for name in (SLABS, PYTORCH):
            run.add(work, name, {"peak_reserved": [1.2]})
    run.add(PAIR, HOST_ARENA, {"warm": [80]})
    return run


def missed(results):
    return [(check.target, check.work) for check in check_targets(results) if not check.met]


def render(results, folder):
    results.save(folder / "run.json")
    command = [sys.executable, ROOT / "benchmarks/compare", "--from", folder / "run.json", "-o", folder]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("section", "work", "name", "measure", "figure", "target"),
    [
        ("python", "gpt2_train", EXPANDABLE, "warm", 690, "7 times the fastest peer"),
        ("python", PAIR, EXPANDABLE, "warm", 599, "6 times the fastest peer"),
        ("python", PAIR, HOST_ARENA, "warm", 81, "Host arena within"),
        ("python", "gpt2_train", CUPY, "cold", 990, "Cold pass under CuPy's"),
        ("python", "gpt2_train", BASELINE, "cold", 1520, "Cold pass at most 0.65"),
        ("python", "gpt2_train", EXPANDABLE, "cold", 999, "Cold pass no slower"),
        ("python", "cupy_tables", ARENA, "peak_reserved", 1.041, "Peak reserved at most 1.04"),
        ("python", "cupy_tables", ARENA, "varied_peak_reserved", 1.061, "With varied sizes, at most 1.06"),
        ("python", "cupy_tables", EXPANDABLE, "peak_reserved", 1.029, "Peak reserved within"),
        ("python", "cupy_tables", ARENA, "warm_at_limit", 701, "Second pass"),
        ("python", "cupy_tables", SLABS, "peak_reserved", 1.201, "Slabs"),
        ("python", "gpt2_train", CUPY, "smallest_limit", 1.004, "Smallest limit"),
        ("c_table", "gpt2_train", ARENA, "foreign", 41, "40 ns"),
    ],
)
def test_one_worse_figure_misses_one_target(results, section, work, name, measure, figure, target):
    assert missed(results) == []
    getattr(results, section)[work][name][measure] = [figure]

    ((found, _),) = missed(results)

    assert found.startswith(target)


@pytest.mark.parametrize(
    ("measure", "good", "bad", "target"),
    [
        ("warm", 50, 141, "5 times the fastest peer"),
        ("peak_reserved", 1.0, 1.101, "Peak reserved at most 1.10"),
        ("varied_peak_reserved", 1.0, 1.121, "With varied sizes, at most 1.12"),
    ],
)
def test_a_good_mean_does_not_hide_one_bad_trace(results, measure, good, bad, target):
    for work in results.traces:
        results.python[work][ARENA][measure] = [bad if work == "gpt2_train" else good]

    assert missed(results) == [(target, "gpt2_train")]


def test_a_target_whose_figure_is_missing_is_not_met(results):
    del results.python["gpt2_train"][CUPY]["cold"]

    assert missed(results) == [("Cold pass under CuPy's", MEAN)]


@pytest.mark.parametrize(("share", "misses"), [(0.64, 0), (0.66, 1)])
def test_without_a_baseline_its_stated_ratios_stand_in(results, share, misses):
    del results.versions[BASELINE]
    for work, ratio in STATED_BASELINE.items():
        results.python[work][CUPY]["cold"] = [1000 / ratio / share]

    assert len(missed(results)) == misses


def test_a_run_of_the_traces_alone_does_not_miss_the_other_targets(results):
    del results.python[PAIR]
    results.c_table.clear()
    assert missed(results)

    results.traces_only = True

    assert missed(results) == []


def test_varied_passes_keep_equal_sizes_equal_and_know_their_peaks():
    work = Workload("", [(0, 10**6), (1, 10**6), (0, FREED), (0, 10**7)], 11 * 10**6, [0] * 4)

    first, *later = varied_passes(work)

    assert first == work
    assert len({each.peak for each in (first, *later)}) == 3
    for each in later:
        one, two, freed, three = (size for _, size in each.events)
        assert (one, freed, each.peak) == (two, FREED, two + three)
        assert (one, three) == pytest.approx((10**6, 10**7), rel=0.05)


def test_a_footprint_is_over_the_largest_peak_so_far():
    passes = [Workload("", [(0, size * MiB)], size * MiB, [0]) for size in (512, 1024, 256)]

    assert footprint.footprints(passes, cm.HOST) == pytest.approx([1, 1, 1], abs=0.1)


@pytest.mark.parametrize(
    ("allocator", "change", "limited", "misses"),
    [
        ("cuda-arena", {}, False, 0),
        ("cuda-arena", {"times": [10.2]}, False, 2),
        ("cuda-arena", {"reserved": 100}, False, 1),
        ("cuda-arena", {"results": [0.6]}, False, 1),
        ("cuda-slabs", {"times": [10.2]}, True, 1),
        ("cuda-slabs", {"reserved": 101}, False, 1),
        ("cuda-slabs", None, True, 1),
        ("PyTorch", None, False, 4),
        ("PyTorch", None, True, 0),
    ],
)
def test_real_work_is_held_to_its_targets(capsys, allocator, change, limited, misses):
    done = {name: [Turn([10], [0.5], 99 if name == "cuda-arena" else 100, 90, 0)] for name in ALLOCATORS}
    (turn,) = done.pop(allocator)
    if change is not None:
        done[allocator] = [turn._replace(**change)]
    report = Report()

    frameworks.judge(report, "gpt2", frameworks.JOBS["gpt2"], done, limited)

    assert (capsys.readouterr().out.count("MISSED"), report.missed) == (misses, misses > 0)


def test_a_saved_run_is_rendered_and_a_miss_is_the_exit_status(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.add("gpt2_train", CUPY, {"warm": [470, 490]})
    results.gaps.append({"allocator": CUPY, "work": "$x_$", "reason": "a | <b>"})

    done = render(results, tmp_path)

    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout == (tmp_path / "comparison.md").read_text()
    assert "| gpt2_train | 100 | 1 | 490 ±24% | 900 | - | 40 |" in done.stdout
    assert "| 4.90 times CuPy | MISSED |" in done.stdout
    assert r"| a \| \<b> |" in done.stdout
    assert ElementTree.parse(tmp_path / "comparison.svg").getroot().tag.endswith("svg")


def test_other_json_is_refused(tmp_path):
    (tmp_path / "run.json").write_text("{}")

    with pytest.raises(ValueError, match="does not hold a comparison"):
        Results.load(tmp_path / "run.json")


@pytest.mark.parametrize("unlimited", [1.0, 1.07, 2.4, math.nan])
@pytest.mark.parametrize("needed", [1.001, 1.008, 1.069, 1.334, 3.0])
def test_the_search_finds_the_limit_to_one_step_whatever_its_hint(needed, unlimited):
    tried = []

    limit = limits.smallest_limit(PEAK, unlimited, lambda size: tried.append(size) or size >= needed * PEAK)

    assert 0 <= limit / PEAK - needed < limits.STEP
    assert limit in tried
    assert len(tried) <= 18


def test_the_search_gives_up():
    assert limits.smallest_limit(PEAK, 1.2, lambda size: False) is None


def test_the_random_pattern_frees_only_what_is_live_and_knows_its_peak():
    pattern = workloads.random_allocations(1_000, 1024)
    live, peak = {}, 0
    for slot, size in pattern.events:
        if size == FREED:
            del live[slot]
        else:
            live[slot] = size
        peak = max(peak, sum(live.values()))

    assert 15_000 * MiB < peak == pattern.peak < 16_000 * MiB


def test_each_allocation_is_replayed_on_its_stream():
    work = Workload("", [(0, 1), (1, 2), (0, FREED), (0, 3), (1, FREED), (1, 4)], 7, [0, 1, 0, 1, 1, 0])
    held, (runs,) = [None, None], loops.cut(work)

    loops.compile_loops("(size, stream)", "pass", ())["replay"](held, runs, "ab")

    assert held == [(3, "b"), (4, "a")]


@pytest.mark.gpu
def test_a_worker_survives_a_failed_turn_and_reports_its_own_end():
    worker = Worker()
    try:
        worker.load(
            Turns, ARENA, [Workload("two", [(0, 8 * MiB), (1, 8 * MiB), (0, FREED)], 16 * MiB, [0, 1, 0])]
        )
        with pytest.raises(WorkerError, match="KeyError"):
            worker.ask("trace", "none", "own", True)
        assert worker.ask("try_limit", "two", "own", 12 * MiB) is None
        assert worker.ask("try_limit", "two", "own", 16 * MiB) == 16 * MiB
        assert worker.ask("trace", "two", "own", True)["cold_peak_reserved"] == [1.0]
        assert 1 <= worker.ask("varied", "two", "own")["varied_peak_reserved"][0] < 3
        assert list(worker.ask("tight", "two", "own")) == ["cold_at_limit", "warm_at_limit"]
        assert list(worker.ask("c_table_streams", "two")) == ["own", "foreign"]
    finally:
        worker.stop()
    with pytest.raises(WorkerError, match="ended with status -9"):
        worker.ask("timer")


def test_a_worker_imports_from_its_own_path(tmp_path):
    (tmp_path / "only_there.py").write_text("def answer(): return 42")
    worker = Worker(tmp_path)
    try:
        worker.load(importlib.import_module, "only_there")
        assert worker.ask("answer") == 42
    finally:
        worker.stop()
    assert str(tmp_path) not in sys.path
