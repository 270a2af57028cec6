"""With several ranks, after any capture, only a trim or sleep unmaps a page: NCCL may have registered it."""

import os
import time

import pytest

import cymempool as cm
from cymempool._allocators.arena.collectives import note_rank_count
from tests.support import driver
from tests.support.memory import MiB, eventually, needs_pinned_pages
from tests.support.pages import page_at
from tests.support.processes import run_python
from tests.support.spans import churn

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:device 0 is full")]


@pytest.fixture(params=[1, 2])
def has_peers(request):
    """A graph has been captured, in a process that is alone, as the control, or one of two ranks."""
    note_rank_count(request.param)
    stream = cm.Stream(0)
    with driver.Capture(stream, "global") as capture:
        cm.Arena(0).allocate(1, stream).close()
    capture.destroy()
    return request.param > 1


def with_holes(**options):
    """An arena at its limit of 16 MiB, its live buffers, and the addresses of the idle pages between them."""
    arena = cm.Arena(0, limit=16 * MiB, **options)
    buffers = [arena.allocate(2 * MiB) for _ in range(8)]
    holes = [buffer.ptr for buffer in buffers[::2]]
    del buffers[::2]
    driver.synchronize(0)
    return arena, buffers, holes


def are_mapped(addresses):
    return all(map(driver.is_mapped, addresses))


@pytest.mark.parametrize("region", [None, "another"])
def test_idle_pages_do_not_move_to_a_request_until_a_trim(has_peers, region):
    arena, _live, holes = with_holes()

    with cm.region(region) if region else cm.using_pool(arena):
        if has_peers:
            with pytest.raises(cm.OutOfMemoryError):
                arena.allocate(6 * MiB, alignment=4 * MiB)  # which no span serves
            assert are_mapped(holes)
            arena.trim_to(0)
        arena.allocate(6 * MiB, alignment=4 * MiB).close()

    assert not are_mapped(holes)


def test_a_span_serves_a_request_with_no_page_unmapped(has_peers):
    arena, _live, holes = with_holes()

    arena.allocate(6 * MiB).close()

    assert are_mapped(holes)


def test_no_span_is_dropped_for_being_one_too_many(has_peers):
    arena = cm.Arena(0)
    with cm.region("another"):
        blocks = [arena.allocate(2 * MiB) for _ in range(4)]
        del blocks[::2]
        oldest = arena.allocate(4 * MiB).ptr
        blocks += [arena.allocate(2 * MiB) for _ in range(2)]  # These keep its pages.
    arena.limit, arena.wait_timeout, page = 128 * MiB, 0, page_at(arena, oldest)

    churn(arena, cm.Stream.default(0), 2000)

    assert (page_at(arena, oldest) == page) == has_peers


def test_a_lowered_limit_unmaps_nothing(has_peers):
    arena, _live, holes = with_holes()

    arena.limit = 12 * MiB
    arena.allocate(2 * MiB).close()

    assert are_mapped(holes) == has_peers


def test_overflow_takes_host_pages_and_moves_no_idle_one(has_peers):
    needs_pinned_pages()
    arena, _live, holes = with_holes(overflow=32 * MiB)

    with arena.allocate(12 * MiB):
        assert are_mapped(holes) == has_peers
        assert arena.stats().on_host > 4 * MiB if has_peers else arena.stats().on_host == 4 * MiB


@pytest.mark.filterwarnings("ignore:release_after has no effect")
def test_release_after_unmaps_nothing(has_peers):
    arena, _live, holes = with_holes()

    arena.release_after = 0

    if has_peers:
        time.sleep(0.6)
        assert are_mapped(holes)
    else:
        assert eventually(lambda: not any(map(driver.is_mapped, holes)))


def test_a_wake_takes_no_idle_page_but_a_sleep_does(has_peers):
    needs_pinned_pages()
    arena = cm.Arena(0, limit=8 * MiB)
    with cm.region("weights"):
        _weights = arena.allocate(6 * MiB)
    arena.sleep("weights")
    idle = arena.allocate(6 * MiB).ptr

    if has_peers:
        with pytest.raises(cm.OutOfMemoryError):
            arena.wake()
        assert driver.is_mapped(idle)
        arena.sleep()

    assert arena.wake() == 6 * MiB


@pytest.mark.simulated
def test_another_pools_shortage_unmaps_nothing_and_does_not_wait_for_it(has_peers):
    (arena, _live, holes), other = with_holes(), cm.Arena(0)
    other.wait_timeout = 1e6

    with pytest.raises(cm.OutOfMemoryError):
        other.allocate(driver.free_memory())

    assert (are_mapped(holes), arena.stats().used) == (has_peers, 8 * MiB)


def test_the_launchers_ranks_count_from_the_first_capture_on():
    source = """
        arena, stream = cm.Arena(0), cm.Stream(0)

        def kept_under_a_lower_limit():
            arena.limit = None
            arena.allocate(4 << 20).close()
            driver.synchronize(0)
            arena.limit = 0
            return arena.stats().reserved

        print(kept_under_a_lower_limit())
        with driver.Capture(stream, "global"):
            cm.Arena(0).allocate(1, stream).close()
        print(kept_under_a_lower_limit())
    """

    assert run_python(source, env=os.environ | {"WORLD_SIZE": "2"}).split() == ["0", str(4 * MiB)]
