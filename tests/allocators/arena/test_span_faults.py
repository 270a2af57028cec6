"""Driver calls that fail, and other calls that come in between, while a span is made or cut."""

import itertools
import weakref

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver
from tests.support.internals import malloc_bytes
from tests.support.memory import KiB, MiB, contents, fill, holds_data, needs_pinned_pages, reserved_after_trim
from tests.support.spans import (
    HOLE,
    SPAN,
    Board,
    are_intact,
    device_board,
    make_idle,
    pin_before_unmap,
    samples,
    with_holes,
)

pytestmark = pytest.mark.simulated


def with_a_span_to_drop():
    """Return a board whose next span is one too many, and the holes for that."""
    board = device_board()
    choices = board.choices()
    board.use_spans(choices, 128)
    make_idle(board.arena, board.stream)
    return board, next(choices)


@pytest.mark.parametrize("failing", ["allocate", "sleep", "wake", "trim"])
def test_a_fault_at_any_driver_call_loses_nothing(failing):
    needs_pinned_pages()
    failures = 0
    for after in itertools.count():
        arena, held = cm.Arena(0), []
        live, _ = with_holes(arena)
        arena.allocate(HOLE).stream.synchronize()
        steps = {
            "allocate": lambda pool=arena, held=held: held or held.append(pool.allocate(SPAN)),
            "sleep": arena.sleep,
            "wake": arena.wake,
            "trim": lambda pool=arena: pool.trim_to(0),
        }
        for name, step in steps.items():
            if name == "trim":
                held.pop().stream.synchronize()
            if name == failing:
                with control.fail(None, "UNKNOWN", after=after, spare=control.IRREVERSIBLE) as fault:
                    try:
                        step()
                    except cm.Error:
                        failures += 1
            step()
            if name == "allocate":
                fill(held[0], 7)
            assert are_intact(live) and (not held or samples(held[0]) == {7}), name
        assert arena.stats().reserved == 3 * HOLE, fault.function
        if not fault.fired:
            break
    assert failures


def test_a_wake_mends_an_address_that_a_failed_sleep_left_with_the_wrong_memory():
    needs_pinned_pages()
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    buffer = arena.allocate(SPAN)
    fill(buffer, 7)

    # The first host page gets to one of its two addresses, and cannot be taken away again.
    with (
        control.fail("cuMemMap", "UNKNOWN", after=2),
        control.fail("cuMemUnmap", "UNKNOWN", after=2, times=3),
        pytest.raises(cm.CudaError),
    ):
        arena.sleep()
    arena.wake()

    assert contents(buffer) == {7}


def test_the_arena_grows_if_a_span_gets_no_addresses():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)

    with control.fail("cuMemAddressReserve", "OUT_OF_MEMORY", times=None), arena.allocate(SPAN):
        assert arena.stats().reserved == 9 * HOLE


@pytest.mark.parametrize(("function", "after"), [("cuMemMap", 0), ("cuMemMap", 2), ("cuMemSetAccess", 0)])
def test_a_span_that_fails_leaves_no_mapping_and_no_addresses(function, after):
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    before = control.live()

    with control.fail(function, "UNKNOWN", after=after), pytest.raises(cm.CudaError):
        arena.allocate(SPAN)

    assert all(control.live()[kind] == before[kind] for kind in ("mappings", "address_ranges"))


def test_a_span_that_gets_no_addresses_leaves_no_record():
    board = Board(24, arena=cm.Arena(0))
    board.unplug(board.places)
    before = malloc_bytes()

    with control.fail("cuMemAddressReserve", "UNKNOWN", times=None):
        for _ in range(500):
            with pytest.raises(cm.CudaError):
                board.arena.allocate(24 * HOLE)

    assert malloc_bytes() - before < 100 * KiB


@pytest.mark.parametrize("after", range(4))
def test_the_arena_grows_if_any_page_of_a_span_finds_no_memory_for_its_mapping(after):
    board = Board(2, 2 * HOLE, arena=cm.Arena(0))
    board.unplug(board.places)
    board.arena.limit = None

    with control.fail("cuMemMap", "OUT_OF_MEMORY", after=after), board.arena.allocate(4 * HOLE):
        assert board.arena.stats().reserved == 10 * HOLE


def test_a_span_that_could_be_neither_finished_nor_unmapped_serves_nothing_after_a_cut():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    with (
        control.fail("cuMemSetAccess", "UNKNOWN"),
        control.fail("cuMemUnmap", "UNKNOWN"),
        pytest.raises(cm.CudaError),
    ):
        arena.allocate(SPAN)
    on_its_first_pages = [arena.allocate(HOLE) for _ in range(2)]
    driver.synchronize(0)
    assert reserved_after_trim(arena) == 5 * HOLE
    on_its_first_pages.clear()

    assert holds_data(arena.allocate(2 * HOLE))


def test_a_failure_to_drop_an_old_span_is_reported():
    board, places = with_a_span_to_drop()
    board.unplug(places)

    with control.fail("cuMemUnmap", "UNKNOWN"), pytest.raises(cm.CudaError, match="cuMemUnmap"):
        board.arena.allocate(2 * HOLE, board.stream)

    assert holds_data(board.arena.allocate(2 * HOLE, board.stream))


def test_no_span_is_made_of_holes_that_were_taken_in_the_meantime():
    board, places = with_a_span_to_drop()
    board.unplug(places)
    weakly, reservations = weakref.ref(board), control.calls("cuMemAddressReserve")
    control.before("cuMemUnmap", lambda: weakly().plug(1))

    with pytest.raises(cm.OutOfMemoryError):
        board.arena.allocate(2 * HOLE, board.stream)

    assert control.calls("cuMemAddressReserve") == reservations


def test_a_span_that_begins_inside_a_page_cannot_be_pinned_while_that_page_is_cut_off():
    arena = cm.Arena(0, limit=16 * MiB)
    blocks = [arena.allocate(size * MiB) for size in (2, 3, 3, 2, 2, 2, 2)]
    blocks[2].close(), blocks[4].close()
    ptr = arena.allocate(5 * MiB).ptr
    assert ptr % HOLE == MiB
    blocks[1].close()
    _on_the_later_pages = [arena.allocate(HOLE) for _ in range(4)][::3]  # The first fills the exact hole.
    driver.synchronize(0)
    outcomes = pin_before_unmap(arena, ptr, 1)

    assert (reserved_after_trim(arena), outcomes) == (12 * MiB, ["refused"])
