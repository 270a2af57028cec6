"""Which free pages go into a new span."""

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import MiB, fill
from tests.support.pages import page_at, pages_under
from tests.support.spans import HOLE, SPAN, make_idle


def test_a_span_begins_and_ends_inside_pages_that_have_live_bytes():
    arena = cm.Arena(cm.HOST, limit=16 * MiB)
    blocks = [arena.allocate(size * MiB) for size in (3, 3, 4, 3, 3)]
    first, last = blocks[1].ptr, blocks[3].ptr
    blocks[1].close(), blocks[3].close()

    with arena.allocate(6 * MiB) as buffer:
        homes = pages_under(arena, first, 3 * MiB) + pages_under(arena, last, 3 * MiB)
        assert pages_under(arena, buffer.ptr, buffer.size) == homes


@pytest.mark.gpu
def test_a_span_that_begins_and_ends_in_one_page_has_no_byte_twice():
    arena = cm.Arena(0)
    arena.allocate(160 * MiB).close()  # Its pages are of 32 MiB.
    _first, before, between, after, _last = [arena.allocate(size * MiB) for size in (32, 44, 8, 44, 32)]
    before.close(), after.close()
    ptr = arena.allocate(88 * MiB).ptr
    between.close()

    with arena.allocate(106 * MiB) as buffer:
        assert buffer.ptr != ptr
        fill(buffer, 1)
        driver.fill(buffer.ptr + 53 * MiB, 53 * MiB, 2, buffer.stream)
        assert set(driver.read(buffer.ptr, 53 * MiB, buffer.stream)) == {1}


def test_a_span_is_aligned_for_each_request_that_it_serves():
    arena = cm.Arena(cm.HOST, limit=16 * MiB)
    blocks = [arena.allocate(size) for size in (2 * MiB + 256, 4 * MiB - 256, 4 * MiB, 4 * MiB, 2 * MiB)]
    blocks[1].close(), blocks[3].close()
    assert arena.allocate(6 * MiB).ptr % MiB == 256

    assert arena.allocate(6 * MiB, alignment=MiB).ptr % MiB == 0
    assert page_at(arena, blocks[2].ptr + 4 * MiB), "no page had to move"


def test_a_span_has_the_records_to_cut_each_piece_out_of_a_larger_block():
    arena = cm.Arena(cm.HOST)
    blocks = [arena.allocate(HOLE) for _ in range(4 * 40)]
    del blocks[1::4]
    ptr = arena.allocate(40 * HOLE).ptr
    blocks = blocks[2::3]  # Each piece is now in the middle of a free block.

    for _ in range(300):
        blocks += [arena.allocate(256) for _ in range(3)]  # These use up the spare records.
        assert arena.allocate(40 * HOLE).ptr == ptr


@pytest.mark.gpu
def test_a_span_stops_short_of_a_neighbour_that_another_stream_still_uses():
    arena, stream, other = cm.Arena(0), cm.Stream(0), cm.Stream(0)
    blocks = [arena.allocate(HOLE, each) for each in (stream, other, stream, stream, stream)]
    busy = page_at(arena, blocks[1].ptr)

    with driver.Gate(other):
        del blocks[3], blocks[:2]
        with arena.allocate(SPAN, stream) as buffer:
            assert busy not in pages_under(arena, buffer.ptr, SPAN)


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        pytest.param((3, 3, 4, 3, 3, 4, 2), 10, id="the end is not the largest hole"),
        pytest.param((3, 2, 4, 2, 3, 2, 2), 4, id="the ends have no whole page"),
    ],
)
def test_a_span_has_the_holes_that_share_pages_at_its_ends(sizes, wanted):
    """Every second size is a hole. No page may have to move."""
    arena = cm.Arena(cm.HOST, limit=sum(sizes) * MiB)
    blocks = [arena.allocate(size * MiB) for size in sizes]
    start, pages = blocks[0].ptr, pages_under(arena, blocks[0].ptr, arena.limit)
    del blocks[1::2]

    with arena.allocate(wanted * MiB):
        assert pages_under(arena, start, arena.limit) == pages


@pytest.mark.gpu
@pytest.mark.parametrize("idle_size", [HOLE, 2 * HOLE])
def test_of_too_many_holes_a_span_takes_the_128_largest(idle_size):
    """The stream's own holes are found before the idle ones."""
    sizes = [HOLE, 2 * HOLE] * 3 + [2 * HOLE] * 125
    arena, stream = cm.Arena(0, limit=sum(sizes) + len(sizes) * HOLE), cm.Stream(0)
    arena.wait_timeout = 0
    blocks = [arena.allocate(each, stream) for size in sizes for each in (size, HOLE)]
    pages = [page_at(arena, block.ptr) for block in blocks[::2] if block.size > HOLE]
    for block in blocks[:12:2]:
        if block.size == idle_size:
            block.close()
    make_idle(arena, stream)

    with driver.Gate(stream):
        del blocks[::2], block
        with arena.allocate(128 * 2 * HOLE, stream) as buffer:
            assert set(pages_under(arena, buffer.ptr, buffer.size)[::2]) == set(pages)
            assert arena.stats().reserved == arena.limit
