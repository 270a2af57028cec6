"""A job that gives its memory back between rounds, or works beside sleeping memory, keeps its footprint."""

import random

import pytest

import cymempool as cm
from tests.support.memory import GiB, needs_pinned_pages


def peak_of_a_round(arena, seed):
    """Blocks of many sizes and lifetimes, which need about a dozen spans."""
    draw, live = random.Random(seed), {}
    arena.reset_peaks()
    for _ in range(200):
        slot = draw.randrange(12)
        live[slot] = None
        live[slot] = arena.allocate(int(2 ** draw.uniform(21, 27)))
    return arena.stats().peak_reserved


@pytest.mark.parametrize("seed", range(2))
def test_the_peak_does_not_creep_up_with_a_trim_after_each_round(seed):
    arena, peaks = cm.Arena(cm.HOST), []
    for _ in range(40):
        peaks.append(peak_of_a_round(arena, seed))
        arena.trim_to(0)

    assert max(peaks[2:]) <= max(peaks[:2])


@pytest.mark.gpu
def test_the_peak_does_not_creep_up_with_a_sleep_after_each_round():
    needs_pinned_pages()
    arena, peaks = cm.Arena(0), []
    for _ in range(40):
        peaks.append(peak_of_a_round(arena, 0))
        arena.sleep()
        arena.wake()

    assert max(peaks[2:]) <= max(peaks[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_work_beside_a_sleeping_region_does_not_take_back_what_that_gave_up(seed):
    arena = cm.Arena(0)
    with cm.region("weights"):
        _weights = arena.allocate(GiB)
    arena.sleep("weights", keep=False)

    assert peak_of_a_round(arena, seed) == peak_of_a_round(cm.Arena(0), seed)
