"""Spans: free pages mapped again side by side, for a request that no hole holds."""

import contextlib
import ctypes
import itertools
import os
import random
import weakref

import pytest

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import (
    GiB,
    MiB,
    contents,
    eventually,
    fill,
    needs_pinned_pages,
    reserved_after_trim,
)
from tests.support.pages import page_at, pages_under
from tests.support.spans import churn

IRREVERSIBLE = ["cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"]
HOLE = 2 * MiB
SPAN = 3 * HOLE


def with_holes(arena, stream=None):
    """Return the live buffers, each full of 1, and the addresses of the three holes before them."""
    buffers = [arena.allocate(HOLE, stream) for _ in range(6)]
    holes = [buffer.ptr for buffer in buffers[::2]]
    del buffers[::2]
    for buffer in buffers if arena.device != cm.HOST else ():
        fill(buffer, 1)
    return buffers, holes


def samples(buffer):
    """The values of one byte in each granule."""
    return {
        driver.read(buffer.ptr + offset, 1, buffer.stream)[0] for offset in range(0, buffer.size, 2 * MiB)
    }


def are_intact(buffers):
    return all(samples(buffer) == {1} for buffer in buffers)


def replay(arena, seed, scale=1.0):
    """Blocks of many sizes and lifetimes."""
    draw, live = random.Random(seed), {}
    for _ in range(200):
        live[draw.randrange(12)] = arena.allocate(int(scale * 2 ** draw.uniform(22, 29)))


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


@pytest.mark.simulated
def test_no_span_is_made_for_an_alignment_beyond_a_granule():
    arena = cm.Arena(0)
    blocks = [arena.allocate(size * MiB) for size in (6, 2) * 3]
    del blocks[::2]
    ranges = control.live()["address_ranges"]

    assert arena.allocate(8 * MiB, alignment=4 * MiB).ptr % (4 * MiB) == 0
    assert control.live()["address_ranges"] == ranges


def test_a_span_has_the_records_to_cut_each_piece_out_of_a_larger_block():
    arena = cm.Arena(cm.HOST)
    blocks = [arena.allocate(HOLE) for _ in range(3 * 40)]
    del blocks[::3]
    ptr = arena.allocate(40 * HOLE).ptr
    del blocks[::2]

    for _ in range(300):
        blocks += [arena.allocate(256) for _ in range(3)]  # These use up the spare records.
        assert arena.allocate(40 * HOLE).ptr == ptr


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
def test_a_span_stops_short_of_a_neighbour_that_another_stream_still_uses():
    arena, stream, other = cm.Arena(0), cm.Stream(0), cm.Stream(0)
    blocks = [arena.allocate(HOLE, each) for each in (stream, other, stream, stream, stream)]
    busy = page_at(arena, blocks[1].ptr)

    with driver.Gate(other):
        del blocks[3], blocks[:2]
        with arena.allocate(SPAN, stream) as buffer:
            assert busy not in pages_under(arena, buffer.ptr, SPAN)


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
def test_the_part_of_a_span_that_is_being_cut_off_cannot_be_pinned():
    arena, outcomes = cm.Arena(0), []
    _live, _ = with_holes(arena)
    ptr = arena.allocate(SPAN).ptr
    driver.synchronize(0)
    weakly = weakref.ref(arena)

    def pin():
        try:
            outcomes.append(Pins(weakly(), ptr + 2 * HOLE, HOLE))
        except cm.Error:
            outcomes.append("refused")

    control.before("cuMemUnmap", pin)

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
                with control.fail(None, "UNKNOWN", after=after, spare=IRREVERSIBLE) as fault:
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


@pytest.mark.simulated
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


@pytest.mark.simulated
def test_the_arena_grows_if_a_span_gets_no_addresses():
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)

    with control.fail("cuMemAddressReserve", "OUT_OF_MEMORY", times=None), arena.allocate(SPAN):
        assert arena.stats().reserved == 9 * HOLE


@pytest.mark.simulated
@pytest.mark.parametrize(("function", "after"), [("cuMemMap", 0), ("cuMemMap", 2), ("cuMemSetAccess", 0)])
def test_a_span_that_fails_leaves_no_mapping_and_no_addresses(function, after):
    arena = cm.Arena(0)
    _live, _ = with_holes(arena)
    before = control.live()

    with control.fail(function, "UNKNOWN", after=after), pytest.raises(cm.CudaError):
        arena.allocate(SPAN)

    assert all(control.live()[kind] == before[kind] for kind in ("mappings", "address_ranges"))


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
