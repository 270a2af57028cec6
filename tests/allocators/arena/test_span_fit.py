"""Which requests get a span that is there already."""

import ctypes

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import contents, fill
from tests.support.spans import HOLE, SPAN, Board, make_idle


def test_a_span_is_kept_from_requests_under_a_quarter_of_its_size():
    board = Board(12)
    board.unplug(board.places)
    ptr = board.arena.allocate(12 * HOLE).ptr

    assert board.arena.allocate(3 * HOLE).ptr == ptr
    assert board.arena.allocate(2 * HOLE).ptr != ptr


def test_a_shorter_block_neither_needs_nor_clears_the_pieces_beyond_it():
    board = Board(4)
    span = board.use_span(board.places)
    for place in board.places[2:]:
        ctypes.memset(place, 1, HOLE)
    board.unplug(board.places[:2])

    with board.arena.allocate(2 * HOLE) as buffer:
        assert buffer.ptr == span.ptr
        assert [ctypes.string_at(place, 1) for place in board.places[2:]] == [b"\1"] * 2


@pytest.mark.gpu
def test_a_span_serves_a_stream_whose_own_blocks_are_only_some_of_its_pieces():
    board = Board(2, arena=cm.Arena(0), stream=cm.Stream(0))
    span = board.use_span(board.places)
    for plug in board.plugs.values():
        fill(plug, 7)
    board.unplug(board.places[:1])
    make_idle(board.arena, board.stream)

    with driver.Gate(board.stream):
        board.unplug(board.places[1:])
        buffer = board.arena.allocate(2 * HOLE, board.stream)

    assert (buffer.ptr, contents(buffer)) == (span.ptr, {7})


@pytest.mark.parametrize("device", [cm.HOST, pytest.param(0, marks=pytest.mark.gpu)])
def test_a_span_comes_before_a_newer_end_of_the_heap_even_after_another_span_has_gone(device):
    stream = cm.Stream.default(device)
    board = Board(5, arena=cm.Arena(device), stream=stream)
    span, other = board.use_span(board.places[:3]), board.use_span(board.places[3:])
    board.arena.limit = None
    end = board.arena.allocate(2 * SPAN, stream)
    board.unplug(board.places[3:])
    stream.synchronize()
    board.arena.trim_to(0)
    assert not board.has(other)
    end.close()
    board.unplug(board.places[:3])

    assert board.arena.allocate(SPAN, stream).ptr == span.ptr


def test_a_hole_that_fits_comes_before_a_span():
    board = Board(3)
    board.use_span(board.places)
    board.arena.limit = None
    hole, _wall = [board.arena.allocate(size) for size in (SPAN, HOLE)]
    ptr = hole.ptr
    hole.close()
    board.unplug(board.places)

    assert board.arena.allocate(SPAN).ptr == ptr
