"""Spans: free pages mapped again side by side, for a request that no hole holds."""

import ctypes
import os
import weakref

import pytest

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import (
    MiB,
    contents,
    eventually,
    fill,
    needs_pinned_pages,
    reserved_after_trim,
)
from tests.support.pages import page_at
from tests.support.spans import HOLE, SPAN, Board, are_intact, pin_before_unmap, with_holes


def resident_bytes(ptr, size):
    page = os.sysconf("SC_PAGE_SIZE")
    flags = ctypes.create_string_buffer(size // page)
    if ctypes.CDLL(None).mincore(ctypes.c_void_p(ptr), ctypes.c_size_t(size), flags):
        return 0
    return page * sum(flag & 1 for flag in flags.raw)


@pytest.mark.gpu
def test_a_request_that_no_hole_holds_gets_the_holes_pages():
    arena = cm.Arena(0)
    live, holes = with_holes(arena)

    with arena.allocate(SPAN) as buffer:
        fill(buffer, 7)
        assert arena.stats().peak_reserved == 6 * HOLE
        assert [set(driver.read(hole, HOLE, buffer.stream)) for hole in holes] == [{7}] * 3
        with arena.allocate(HOLE) as other:
            fill(other, 8)
            assert other.ptr not in holes
        assert contents(buffer) == {7}

    assert are_intact(live)
    assert [buffer.ptr for buffer in [arena.allocate(HOLE) for _ in holes]] == holes


@pytest.mark.simulated
def test_no_span_is_made_for_an_alignment_beyond_a_granule():
    arena = cm.Arena(0)
    blocks = [arena.allocate(size * MiB) for size in (6, 2) * 3]
    del blocks[::2]
    ranges = control.live()["address_ranges"]

    assert arena.allocate(8 * MiB, alignment=4 * MiB).ptr % (4 * MiB) == 0
    assert control.live()["address_ranges"] == ranges


@pytest.mark.gpu
def test_another_stream_gets_neither_address_while_work_on_a_span_is_queued():
    arena, stream, other = cm.Arena(0), cm.Stream(0), cm.Stream(0)
    live, holes = with_holes(arena, stream)
    with driver.Gate(stream):
        with arena.allocate(SPAN, stream) as buffer:
            ptr = buffer.ptr
            fill(buffer, 7)
        others = [arena.allocate(size, other) for size in (SPAN, HOLE)]
        assert not {each.ptr for each in others} & {ptr, *holes}
        arena.trim_to(0)
        assert driver.is_mapped(ptr)
    stream.synchronize()

    assert arena.allocate(SPAN, other).ptr == ptr
    assert are_intact(live)


@pytest.mark.gpu
def test_a_trim_cuts_a_span_at_an_idle_page_and_spares_the_block_before_it():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    arena.allocate(SPAN).close()
    shorter = arena.allocate(2 * HOLE)
    fill(shorter, 7)
    shorter.stream.synchronize()

    assert reserved_after_trim(arena) == 5 * HOLE
    assert not driver.is_mapped(shorter.ptr + 2 * HOLE)
    assert contents(shorter) == {7}
    ptr = shorter.ptr
    shorter.close()
    driver.synchronize(0)
    assert reserved_after_trim(arena) == 3 * HOLE
    assert page_at(arena, ptr) is None


@pytest.mark.gpu
@pytest.mark.parametrize("timer", [False, True])
def test_the_pages_of_a_freed_span_go_back_to_the_driver(timer):
    before = control.live()["mappings"] if control.active() else None
    arena = cm.Arena(0, release_after=0.05 if timer else None)
    live, _ = with_holes(arena)
    arena.allocate(SPAN).close()
    del live
    driver.synchronize(0)

    assert eventually(lambda: arena.stats().reserved == 0) if timer else reserved_after_trim(arena) == 0
    assert not control.active() or control.live()["mappings"] == before


@pytest.mark.gpu
def test_a_graph_keeps_a_span_that_it_freed_through_trims_and_sleep():
    needs_pinned_pages()
    arena, stream = cm.Arena(0), cm.Stream(0)
    live, _ = with_holes(arena, stream)
    result = arena.allocate(SPAN, stream, alignment=4 * MiB)
    stream.synchronize()
    arena.trim_to(1 << 40)
    reserved = arena.stats().reserved
    with driver.Capture(stream) as graph, arena.allocate(SPAN, stream) as temporary:
        fill(temporary, 7)
        driver.copy(result.ptr, temporary.ptr, SPAN, stream)
    assert arena.stats().reserved == reserved

    arena.trim_to(0)
    arena.sleep(), arena.wake()
    other = arena.allocate(SPAN, stream)
    fill(other, 8)
    graph.launch(stream)

    assert (contents(result), contents(other), are_intact(live)) == ({7}, {8}, True)
    graph.destroy()


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [True, False])
def test_a_block_in_a_span_sleeps_and_wakes(keep):
    needs_pinned_pages()
    arena = cm.Arena(0)
    with cm.region("model"):
        live, _ = with_holes(arena)
        buffer = arena.allocate(SPAN)
    fill(buffer, 7)
    assert arena._live_by_region() == {"model": 6 * HOLE}

    assert arena.sleep("model", keep=keep) == 6 * HOLE
    assert arena.stats().reserved == 0
    if keep:
        assert contents(buffer) == {7}
        fill(buffer, 8)
    assert arena.wake() == 6 * HOLE

    assert (contents(buffer), contents(live[0])) == (({8}, {1}) if keep else ({0}, {0}))
    arena.sleep(keep=keep)
    buffer.close()
    assert arena._live_by_region() == {"model": 3 * HOLE}
    assert arena.wake() == 3 * HOLE


@pytest.mark.gpu
def test_a_sleep_drops_the_spans_that_nothing_uses():
    needs_pinned_pages()
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr
    _in_the_holes = [arena.allocate(HOLE) for _ in range(3)]
    assert driver.is_mapped(ptr)

    arena.sleep()

    assert page_at(arena, ptr) is None


@pytest.mark.gpu
def test_a_sleep_of_one_region_leaves_the_spans_of_the_others():
    needs_pinned_pages()
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr
    with cm.region("model"):
        _weights = arena.allocate(HOLE)

    arena.sleep("model")

    assert driver.is_mapped(ptr)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:device 0 is full")
def test_a_span_comes_before_overflow_and_outlasts_it():
    needs_pinned_pages()
    arena = cm.Arena(0, limit=6 * HOLE, overflow="64MiB")
    live, _ = with_holes(arena)
    buffer = arena.allocate(SPAN)
    fill(buffer, 7)
    assert arena.stats().peak_on_host == 0

    with arena.allocate(HOLE) as spike:
        fill(spike, 8)
        assert (arena.stats().on_host, contents(buffer)) == (HOLE, {7})
        ptr = buffer.ptr
        buffer.close()

    assert arena.allocate(SPAN).ptr == ptr
    assert are_intact(live)


@pytest.mark.gpu
def test_a_span_that_another_process_has_mapped_keeps_its_addresses():
    arena = cm.Arena(0)
    _live, holes = with_holes(arena)
    buffer = arena.allocate(SPAN)
    ptr, pins = buffer.ptr, Pins(arena, buffer.ptr + HOLE, HOLE)
    buffer.close()
    driver.synchronize(0)

    assert reserved_after_trim(arena) == 5 * HOLE
    assert page_at(arena, ptr + HOLE) in {page_at(arena, hole) for hole in holes} - {None}
    del pins
    assert reserved_after_trim(arena) == 3 * HOLE


@pytest.mark.gpu
def test_a_span_is_kept_up_to_its_furthest_pin_and_a_request_for_those_pages_ends():
    arena = cm.Arena(0, limit=6 * HOLE)
    _live, _ = with_holes(arena)
    with arena.allocate(SPAN) as buffer:
        last = buffer.ptr + 2 * HOLE
        _pins = Pins(arena, last, HOLE)
        Pins(arena, buffer.ptr, HOLE)

    with cm.region("another"), pytest.raises(cm.OutOfMemoryError):
        arena.allocate(HOLE)
    assert reserved_after_trim(arena) == 6 * HOLE
    assert driver.is_mapped(last)


@pytest.mark.simulated
def test_the_part_of_a_span_that_is_being_cut_off_cannot_be_pinned():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr
    driver.synchronize(0)
    outcomes = pin_before_unmap(arena, ptr + 2 * HOLE, HOLE)

    assert (reserved_after_trim(arena), outcomes) == (3 * HOLE, ["refused"])


@pytest.mark.simulated
def test_a_trim_passes_over_a_span_that_is_pinned_after_its_pages_were_chosen():
    arena, pins = cm.Arena(0), []
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr
    driver.synchronize(0)
    weakly = weakref.ref(arena)  # The callback is kept for good.
    control.before("cuMemUnmap", lambda: pins.append(Pins(weakly(), ptr + HOLE, HOLE)))

    assert reserved_after_trim(arena) == 5 * HOLE
    pins.clear()
    assert reserved_after_trim(arena) == 3 * HOLE


@pytest.mark.gpu
@pytest.mark.multi_gpu
def test_a_peer_reaches_spans_made_before_and_after_it_was_let_in():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    before = arena.allocate(SPAN)
    arena.enable_access_from(1)
    _more, _ = with_holes(arena)
    after = arena.allocate(SPAN)
    driver.synchronize(0)

    for buffer in (before, after):
        driver.fill(buffer.ptr, SPAN, 7, driver.LEGACY, 1)
    driver.synchronize(driver.LEGACY, 1)

    assert (contents(before), contents(after), arena.stats().reserved) == ({7}, {7}, 12 * HOLE)


@pytest.mark.gpu
def test_a_request_ends_though_the_pages_added_for_its_span_are_of_no_use():
    """A span has at most 128 pieces, and the one page that there is room for is smaller than any hole."""
    arena, stream, other = cm.Arena(0, limit=(130 * 6 + 4) * MiB), cm.Stream(0), cm.Stream(0)
    arena.wait_timeout = 0
    blocks = [arena.allocate(size * MiB, stream) for size in (4, 2) * 130]
    elsewhere = arena.allocate(HOLE, other)

    with driver.Gate(stream), driver.Gate(other), pytest.raises(cm.OutOfMemoryError):
        del blocks[::2], elsewhere
        arena.allocate(128 * 4 * MiB + HOLE, stream)
    stream.synchronize()

    assert arena.allocate(128 * 4 * MiB + HOLE, stream).ptr


def test_ordinary_host_memory_is_resident_at_one_address_only():
    arena = cm.Arena(cm.HOST)
    _live, holes = with_holes(arena)
    for hole in holes:
        ctypes.memset(hole, 1, HOLE)

    with arena.allocate(SPAN) as buffer:
        ptr = buffer.ptr
        ctypes.memset(ptr, 7, SPAN)
        assert ([resident_bytes(hole, HOLE) for hole in holes], resident_bytes(ptr, SPAN)) == ([0] * 3, SPAN)

    assert (resident_bytes(ptr, SPAN), arena.stats().peak_reserved) == (0, 6 * HOLE)


def test_a_host_span_that_is_preferred_to_the_end_of_the_heap_is_resident_at_one_address_only():
    board = Board(3)
    span = board.use_span(board.places)
    board.arena.limit = None
    board.arena.allocate(2 * SPAN).close()
    for place in board.places:
        ctypes.memset(place, 1, HOLE)
    board.unplug(board.places)

    with board.arena.allocate(SPAN) as buffer:
        assert buffer.ptr == span.ptr
        assert [resident_bytes(place, HOLE) for place in board.places] == [0] * 3


@pytest.mark.gpu
def test_a_host_span_keeps_its_contents_until_the_stream_of_its_free_has_finished():
    arena, stream = cm.Arena(cm.HOST), cm.Stream(0)
    _live, _ = with_holes(arena)
    buffer = arena.allocate(SPAN, stream)
    ptr = buffer.ptr
    ctypes.memset(ptr, 7, SPAN)

    with driver.Gate(stream):
        buffer.close()
        arena.trim_to(0)
        assert ctypes.string_at(ptr + SPAN - 1, 1) == b"\7"
    stream.synchronize()

    assert reserved_after_trim(arena) == 3 * HOLE


@pytest.mark.parametrize(("survivor", "temporary"), [(1.5, 30), (1.1, 31), (3, 100), (5.3, 64.5)])
def test_survivors_between_large_temporaries_do_not_keep_their_pages(survivor, temporary):
    arena = cm.Arena(cm.HOST)
    blocks = [arena.allocate(int(size * MiB)) for size in [temporary, survivor] * 60]

    del blocks[::2]

    each = survivor if survivor < 2 else survivor + 2.1
    assert reserved_after_trim(arena) <= (60 * each + 24) * MiB


def test_a_small_block_leaves_a_span_to_the_large_ones():
    arena = cm.Arena(cm.HOST)
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr

    assert arena.allocate(2 * MiB - 512).ptr != ptr
