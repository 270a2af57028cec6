"""Whether a request that fits no hole gets a span or new pages, and the footprint that results."""

import contextlib
import random

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support.memory import GiB, MiB
from tests.support.pages import page_at
from tests.support.spans import HOLE, SPAN, Board, with_holes

PEAK = 1000 * MiB


def replay(arena, seed, scale=1.0):
    """Blocks of many sizes and lifetimes."""
    draw, live = random.Random(seed), {}
    for _ in range(200):
        live[draw.randrange(12)] = arena.allocate(int(scale * 2 ** draw.uniform(22, 29)))


def at_its_peak(spans=0, holes=24, *, arena=None):
    """A board with no limit, which has been full at `PEAK` bytes, has made some spans and now has holes."""
    board = Board(24, arena=arena)
    board.arena.limit = PEAK
    board.walls.append(board.arena.allocate(PEAK - board.arena.stats().reserved))
    board.use_spans(board.choices(), spans)
    board.arena.limit = None
    board.unplug(board.places[:holes])
    return board


def growth_for(board, mebibytes):
    """Allocate a block that stays, and return the MiB that were added for it."""
    before = board.arena.stats().reserved
    board.walls.append(board.arena.allocate(mebibytes * MiB))
    return (board.arena.stats().reserved - before) // MiB


def allocate_often(arena, count):
    for _ in range(count):
        arena.allocate(HOLE).close()


@pytest.mark.parametrize(("spans", "most"), [(0, 20), (64, 20), (106, 40)])
def test_the_arena_grows_within_a_slack_of_the_peak_that_a_burst_of_spans_widens(spans, most):
    assert growth_for(at_its_peak(spans), most - 2) == most - 2
    assert growth_for(at_its_peak(spans), most + 2) == 0


@pytest.mark.parametrize(("size", "growth"), [(28, 28), (32, 0)])
def test_a_burst_fades_by_one_span_in_a_thousand_allocations(size, growth):
    board = at_its_peak(64 + 40)

    allocate_often(board.arena, 20_000)

    assert growth_for(board, size) == growth


def test_allocations_before_a_burst_do_not_fade_it():
    arena = cm.Arena(cm.HOST)
    allocate_often(arena, 20_000)
    arena.trim_to(0)

    assert growth_for(at_its_peak(64 + 40, arena=arena), 38) == 38


def test_growth_within_the_slack_does_not_raise_the_peak():
    board = at_its_peak()

    assert [growth_for(board, 16) for _ in range(2)] == [16, 0]


@pytest.mark.simulated
def test_a_request_that_fails_does_not_raise_the_peak():
    """One that is over the limit would not show it, as it is refused before the arena looks for a place."""
    board = at_its_peak(arena=cm.Arena(0))
    assert growth_for(board, 16) == 16

    with control.fail("cuMemCreate", "UNKNOWN"), pytest.raises(cm.CudaError):
        board.arena.allocate(PEAK)

    assert growth_for(board, 16) == 0


@pytest.mark.parametrize(("holes", "growth"), [(2, 40), (3, 34)])
def test_a_span_must_save_half_a_percent_of_the_arena(holes, growth):
    arena = cm.Arena(cm.HOST)
    small = [arena.allocate(MiB) for _ in range(40)]
    small.clear()  # Their pages use up the slack, and no span can have them.

    assert growth_for(at_its_peak(holes=holes, arena=arena), 40) == growth


@pytest.mark.parametrize(("room", "growth"), [(0, 0), (6, 0), (10, 4)])
def test_a_span_that_saves_less_is_made_to_spare_the_last_of_the_room(room, growth):
    board = at_its_peak(holes=2)
    board.arena.limit = PEAK + room * MiB

    assert growth_for(board, 4) == growth
    assert all(page_at(board.arena, place) for place in board.places), "no page had to move"


def test_slabs_get_no_span():
    arena = cm.Arena(upstream=cm.Arena(cm.HOST))
    _live, _ = with_holes(arena)
    before = arena.stats().reserved

    with arena.allocate(SPAN):
        assert arena.stats().reserved == before + SPAN


@pytest.mark.parametrize("earlier", ["trimmed", "refused"])
def test_an_earlier_peak_does_not_let_the_arena_grow_instead(earlier):
    arena = cm.Arena(cm.HOST, limit="1GiB")
    with contextlib.suppress(cm.OutOfMemoryError):
        arena.allocate(512 * MiB if earlier == "trimmed" else 2 * GiB)
    arena.trim_to(0)
    _live, _ = with_holes(arena)

    with arena.allocate(SPAN):
        assert arena.stats().reserved == 6 * HOLE


def test_only_what_the_free_pages_lack_is_added():
    arena = cm.Arena(cm.HOST)
    first, _pin = arena.allocate(4 * GiB), arena.allocate(100 * MiB)
    first.close()

    with arena.allocate(5 * GiB):
        assert arena.stats().peak_reserved == 5 * GiB + 100 * MiB


@pytest.mark.parametrize("seed", range(4))
def test_the_footprint_stays_near_the_live_bytes_as_sizes_change(seed):
    arena = cm.Arena(cm.HOST)
    for scale in (1, 0.96, 1.04):
        replay(arena, seed, scale)

    assert arena.stats().peak_reserved <= 1.1 * arena.stats().peak_used


@pytest.mark.simulated
@pytest.mark.parametrize("limit", [None, "2GiB"])
def test_the_host_predicts_the_device_where_a_second_round_maps_nothing(limit):
    device, host = cm.Arena(0, limit=limit), cm.Arena(cm.HOST, limit=limit)
    replay(host, 1, 0.5), replay(device, 1, 0.5)
    calls = control.calls("cuMemMap"), control.calls("cuMemUnmap")
    assert device.stats().peak_reserved == host.stats().peak_reserved

    replay(device, 1, 0.5)

    assert (control.calls("cuMemMap"), control.calls("cuMemUnmap")) == calls
