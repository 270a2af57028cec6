"""How many spans an arena keeps, which it drops, and that a dropped one leaves nothing behind."""

import contextlib

import pytest

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.integrations import torch_hooks
from tests.integrations.torch_worker import in_worker, worker  # noqa: F401
from tests.simdriver import control
from tests.support import driver
from tests.support.internals import malloc_bytes
from tests.support.memory import KiB, MiB
from tests.support.pages import page_at, pages_under
from tests.support.processes import run_python
from tests.support.spans import HOLE, SPAN, Board, churn, device_board, make_idle, with_holes

USUAL_SPANS = 128


def use_and_finish(board, choices, count):
    for _ in range(count):
        board.use_span(next(choices))
        driver.synchronize(board.stream)  # The arena does not hear of this, and has to ask.


@pytest.mark.parametrize(
    ("holes", "hole", "pieces", "kept"),
    [
        pytest.param(24, HOLE, 2, USUAL_SPANS, id="spans"),
        pytest.param(17, 512 * MiB, 3, 86, id="mappings"),  # The 86th of 768 pages passes 65,536.
        pytest.param(16, HOLE, 8, 65, id="addresses"),  # The 65th of 16 MiB passes 16 times 64 MiB.
    ],
)
def test_past_a_bound_the_oldest_spans_are_dropped(holes, hole, pieces, kept):
    board = Board(holes, hole)

    made = board.use_spans(board.choices(pieces), kept + 3)

    assert [board.has(span) for span in made] == [False] * 3 + [True] * kept


def test_a_span_that_is_used_again_outlasts_newer_ones():
    board = Board(24)
    choices = board.choices()
    made = board.use_spans(choices, USUAL_SPANS)
    assert board.use_span(next(board.choices())) == made[0]

    board.use_span(next(choices))

    assert [board.has(span) for span in made[:3]] == [True, False, True]


@pytest.mark.gpu
def test_busy_spans_are_kept_up_to_twice_the_bound_and_then_none_is_made():
    board = device_board()
    choices = board.choices()

    with driver.Gate(board.stream):
        made = board.use_spans(choices, 2 * USUAL_SPANS)
        with pytest.raises(cm.OutOfMemoryError):
            board.use_span(next(choices))
        assert all(board.has(span) for span in made)


@pytest.mark.simulated
@pytest.mark.parametrize("holder", ["pin", "graph"])
def test_the_oldest_span_is_passed_over_while_it_is_held(holder):
    board = device_board()
    board.unplug(board.places[:2])
    del board.places[:2]
    make_idle(board.arena, board.stream)
    with driver.Capture(board.stream) if holder == "graph" else contextlib.nullcontext() as graph:
        buffer = board.arena.allocate(2 * HOLE, board.stream)
        held = board.note(buffer.ptr, buffer.size)
        _pins = None if graph else Pins(board.arena, buffer.ptr, buffer.size)
        buffer.close()
    board.plug(0 if graph else 2)
    choices = board.choices()
    second = board.use_span(next(choices))

    use_and_finish(board, choices, USUAL_SPANS + 20)

    assert (board.has(held), board.has(second)) == (True, False)
    if graph:
        graph.destroy()


@pytest.mark.gpu
@in_worker
def test_a_librarys_span_is_not_dropped_while_any_of_its_streams_is_busy(pool):
    board, reader = device_board(), torch_hooks.own_stream()
    cm.set_device_pool(0, board.arena)
    board.unplug(board.places[:2])
    del board.places[:2]
    make_idle(board.arena, board.stream)
    read = board.note(torch_hooks.allocate(2 * HOLE, torch_hooks.own_stream()), 2 * HOLE)

    with driver.Gate(reader.handle):
        torch_hooks.free(read.ptr)
        use_and_finish(board, board.choices(), USUAL_SPANS + 20)
        assert board.has(read)


@pytest.mark.simulated
def test_spans_are_bounded_where_sizes_never_repeat_and_busy_ones_are_not_dropped():
    arena, stream = cm.Arena(0, limit=128 * MiB), cm.Stream(0)
    reservations = control.calls("cuMemAddressReserve")

    with driver.Gate(stream):  # The simulation aborts if these fills come to unmapped addresses.
        arena.wait_timeout = 0
        churn(arena, stream, 4000)
        most = control.live()["address_ranges"]
    churn(arena, stream, 4000)

    assert control.calls("cuMemAddressReserve") - reservations > 300
    assert max(most, control.live()["address_ranges"]) <= 260


@pytest.mark.simulated
def test_a_pinned_span_is_not_dropped_among_too_many():
    arena, stream = cm.Arena(0, limit=128 * MiB), cm.Stream(0)
    arena.wait_timeout = 0
    with cm.region("shared"):
        _live, holes = with_holes(arena)
        with arena.allocate(SPAN) as buffer:
            pins = Pins(arena, buffer.ptr, SPAN)

    churn(arena, stream, 4000)

    assert set(pages_under(arena, pins.start, SPAN)) == {page_at(arena, hole) for hole in holes}


@pytest.mark.simulated
def test_a_dropped_span_leaves_no_record():
    board = Board(64)
    choices = board.choices()
    board.use_spans(choices, 2 * USUAL_SPANS)
    before = malloc_bytes()

    board.use_spans(choices, 1500)

    assert malloc_bytes() - before < 100 * KiB


@pytest.mark.simulated
def test_a_span_on_leaked_pages_lets_go_of_its_stream_when_the_arena_goes():
    source = """
        from tests.simdriver import control
        from tests.support.spans import HOLE, SPAN, make_idle, with_holes

        arena, stream = cm.Arena(0), cm.Stream(0)
        live, holes = with_holes(arena, stream)
        arena.allocate(SPAN, stream).close()
        stream.synchronize()
        leaked = [arena.allocate_raw(HOLE) for _ in holes]
        del live
        make_idle(arena, stream)
        del stream
        held = control.live()["streams"]
        del arena
        print(sorted(leaked) == holes, held - control.live()["streams"])
    """

    assert run_python(source).split() == ["True", "1"]
