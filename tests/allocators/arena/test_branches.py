"""A thread that has a heap of its own behind the C table keeps every rule, and nobody can tell."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cymempool as cm
from tests.stress import table as table_stress
from tests.support import driver
from tests.support.c_table import (
    CLOSED,
    OK,
    OUT_OF_MEMORY,
    UNKNOWN_POINTER,
    ask_for_a_branch,
    build_consumer,
    table_of,
)
from tests.support.memory import KiB, MiB, eventually, on_new_thread, reserved_after_trim
from tests.support.processes import run_python


def branched(arena, stream=None):
    """Return the arena's table, once this thread has a branch for `stream`."""
    table = table_of(arena)
    assert eventually(lambda: ask_for_a_branch(arena, stream) or arena._threads_apart)
    return table


def allocate(table, size, stream=0):
    status, ptr = table.allocate(size, stream)
    assert status == OK
    return ptr


def test_threads_that_are_gathered_again_and_again_lose_nothing():
    assert table_stress.run(threads=4, branchings=10, seed=2) > 0


@pytest.mark.real  # not for the GPU, but for the cores that come with one: threads collide only side by side
def test_real_collisions_open_a_branch():
    arena = cm.Arena(cm.HOST)
    table = table_of(arena)
    deadline = time.monotonic() + 20

    def churn(mark):
        while not arena._threads_apart and time.monotonic() < deadline:
            assert table.churn(0, mark << 8, 100_000) == 0

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))

    assert arena._threads_apart
    assert reserved_after_trim(arena) == 0


def test_the_figures_count_what_a_branch_holds():
    arena = cm.Arena(cm.HOST)
    table = branched(arena)
    first, second = allocate(table, 5 * MiB + 1), allocate(table, 1000)
    assert table.deallocate(first) == OK
    assert arena._threads_apart == 1

    stats = arena.stats()
    assert (stats.used, stats.live_count, stats.peak_used) == (1000, 1, 5 * MiB + 1001)
    assert table.deallocate(second) == OK
    assert reserved_after_trim(arena) == 0


def test_its_pointers_work_on_any_thread_and_from_python():
    arena = cm.Arena(cm.HOST)
    table = table_of(arena)
    for free in (
        lambda ptr: on_new_thread(lambda: table.deallocate(ptr)),
        lambda ptr: table.deallocate(ptr, build_consumer().SYNC),
        lambda ptr: table.deallocate(ptr, build_consumer().ALLOCATION_STREAM),
        lambda ptr: table.record_stream(ptr, 0) or table.deallocate(ptr),
        lambda ptr: arena.adopt(ptr, 3 * KiB).close(),
        arena.deallocate_raw,
    ):
        branched(arena)
        ptr = allocate(table, 3 * KiB)

        assert not free(ptr)
        assert table.deallocate(ptr) == UNKNOWN_POINTER
        assert reserved_after_trim(arena) == arena.stats().used == 0


def test_the_gaps_between_its_blocks_serve_others_at_the_limit():
    arena = cm.Arena(cm.HOST, limit=32 * MiB)
    table = branched(arena)
    table.deallocate(allocate(table, 28 * MiB))
    kept = allocate(table, 2 * MiB)  # at the start of that chunk
    assert arena._threads_apart == 1

    with arena.allocate(30 * MiB) as rest:
        assert not rest.ptr <= kept < rest.ptr + rest.size


def test_what_outlives_its_branch_pins_no_page_of_its_own():
    arena = cm.Arena(cm.HOST)
    kept = [arena.adopt(allocate(branched(arena), 256), 256) for _ in range(5)]

    assert (len(kept), reserved_after_trim(arena)) == (5, 2 * MiB)


def test_a_request_above_the_limit_costs_no_idle_page():
    arena = cm.Arena(cm.HOST, limit=64 * MiB)
    arena.allocate(40 * MiB)

    assert branched(arena).allocate(65 * MiB) == (OUT_OF_MEMORY, 0)
    assert arena.stats().reserved >= 40 * MiB


def test_a_closed_arena_refuses_in_a_branch_too():
    arena = cm.Arena(cm.HOST)
    table = branched(arena)
    table.deallocate(allocate(table, MiB))
    arena.close()

    assert table.allocate(MiB) == (CLOSED, 0)


def test_a_branch_stays_within_twice_its_peak():
    arena = cm.Arena(cm.HOST)
    table = branched(arena)
    for size in range(50, 100):
        table.deallocate(allocate(table, size * MiB))

    assert arena.stats().peak_reserved < 300 * MiB


def test_an_arena_can_die_with_a_branch_open():
    arena = cm.Arena(cm.HOST)
    table = branched(arena)
    ptr = allocate(table, 4 * MiB)
    table.deallocate(ptr)
    del arena, table

    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    assert not any(start <= ptr < end for start, end in ranges)


def test_a_forked_child_can_use_what_the_branches_of_lost_threads_held():
    run_python(
        """
        import os, signal, threading, time
        from tests.support.c_table import ask_for_a_branch, table_of

        arena = cm.Arena(cm.HOST)
        table = table_of(arena)
        def churn(mark):
            while True:
                ask_for_a_branch(arena)
                table.churn(0, mark << 8, 5000)
        for mark in range(3):
            threading.Thread(target=churn, args=(mark,), daemon=True).start()
        for _ in range(10):
            while not arena._threads_apart:
                time.sleep(0.001)
            if (pid := os.fork()) == 0:
                signal.alarm(20)
                arena.trim_to(0)
                os._exit(arena._threads_apart or table.churn(0, 7 << 8, 1000))
            assert os.waitpid(pid, 0)[1] == 0
        os._exit(0)
        """
    )


@pytest.mark.gpu
def test_what_a_branch_freed_behind_slow_work_stays_its_streams():
    arena, stream, other = cm.Arena(0), cm.Stream(0), cm.Stream(0)
    table = branched(arena, stream)
    ptr = allocate(table, 8 * MiB, stream.handle)
    with driver.Gate(stream):
        assert table.deallocate(ptr, stream.handle) == OK
        elsewhere = allocate(table, 8 * MiB, other.handle)
        assert elsewhere != ptr
        assert arena._threads_apart == 1
        arena.stats()
        assert arena.allocate(8 * MiB, other).ptr != ptr
        assert arena.allocate(8 * MiB, stream).ptr == ptr
    assert table.deallocate(elsewhere, other.handle) == OK


@pytest.mark.gpu
def test_what_a_branch_freed_before_slow_work_is_anyones():
    arena, stream = cm.Arena(0, limit=64 * MiB), cm.Stream(0)
    table = branched(arena, stream)
    table.deallocate(allocate(table, 40 * MiB, stream.handle), stream.handle)
    stream.synchronize()
    with driver.Gate(stream):
        assert arena.allocate(40 * MiB).ptr


@pytest.mark.gpu
def test_host_memory_on_a_cuda_stream_gets_no_branch_to_reuse_it_early():
    arena, stream = cm.Arena(cm.HOST), cm.Stream(0)
    table = table_of(arena)
    ask_for_a_branch(arena, stream)
    ptr = allocate(table, 4 * MiB, stream.handle)
    with driver.Gate(stream):
        assert table.deallocate(ptr, stream.handle) == OK

        assert arena.adopt(allocate(table, 4 * MiB, stream.handle), 4 * MiB).ptr != ptr


@pytest.mark.gpu
def test_a_free_that_names_another_stream_waits_for_both():
    arena, stream, other = cm.Arena(0), cm.Stream(0), cm.Stream(0)
    table = branched(arena, stream)
    ptr = allocate(table, 8 * MiB, stream.handle)
    with driver.Gate(other):
        assert table.deallocate(ptr, other.handle) == OK
        again = allocate(table, 8 * MiB, stream.handle)
    other.synchronize()

    assert again != ptr
    assert table.deallocate(again, stream.handle) == OK


@pytest.mark.gpu
@pytest.mark.parametrize("apart", [True, False])
def test_memory_from_inside_a_capture_stays_with_the_graph(apart):
    arena, stream = cm.Arena(0), cm.Stream(0)
    table = branched(arena, stream) if apart else table_of(arena)
    table.deallocate(allocate(table, 4 * MiB, stream.handle), stream.handle)
    with driver.Capture(stream) as graph:
        inside = allocate(table, 4 * MiB, stream.handle)
        driver.fill(inside, 4 * MiB, 1, stream)
        assert table.deallocate(inside, stream.handle) == OK
    after = allocate(table, 4 * MiB, stream.handle)
    graph.destroy()

    assert after != inside
    assert table.deallocate(after, stream.handle) == OK


@pytest.mark.simulated
def test_another_pool_on_a_full_device_gets_what_a_branch_has_freed():
    arena, stream = cm.Arena(0), cm.Stream(0)
    table = branched(arena, stream)
    most = driver.free_memory() * 6 // 10
    table.deallocate(allocate(table, most, stream.handle), stream.handle)
    assert arena._threads_apart == 1

    assert cm.Arena(0).allocate(most).ptr
