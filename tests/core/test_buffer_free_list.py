"""Buffers that are taken from the free list of dead ones behave like any other."""

import gc
import os
import sys
import sysconfig
import weakref

import pytest

import cymempool as cm
from tests.support.memory import MiB


@pytest.fixture
def arena():
    made = cm.Arena(cm.HOST)
    [made.allocate(MiB) for _ in range(8)]  # so that there are dead buffers, and memory at hand
    return made


def test_dead_buffers_are_used_again_unless_the_free_list_is_turned_off(arena):
    is_off = "CYMEMPOOL_NO_BUFFER_FREE_LIST" in os.environ.get("CFLAGS", "")
    is_off |= any(map(sysconfig.get_config_var, ("Py_GIL_DISABLED", "Py_DEBUG")))
    buffers = [arena.allocate(100) for _ in range(1000)]  # more than Cython's own list holds
    before = sys.getallocatedblocks()
    buffers.clear()
    given_back = before - sys.getallocatedblocks()
    buffers += [arena.allocate(100) for _ in range(1000)]

    assert (given_back > 900) if is_off else (given_back < 20)
    assert sys.getallocatedblocks() - before < 20


@pytest.mark.parametrize(
    "use", [lambda buffer: None, cm.Buffer.close, memoryview, weakref.ref, cm.Buffer.__dlpack__]
)
def test_a_buffer_remembers_nothing_of_the_one_before(arena, use):
    before = arena.allocate(100)
    kept = use(before)
    del before
    buffer = arena.allocate(200)

    assert (buffer.size, buffer.closed, buffer.allocator, weakref.getweakrefcount(buffer)) == (
        200,
        False,
        arena,
        0,
    )
    del kept
    buffer.close()
    assert arena.stats().used == 0


def test_a_weak_reference_dies_with_its_buffer(arena):
    reference = weakref.ref(arena.allocate(100))
    others = [arena.allocate(100) for _ in range(8)]

    assert reference() is None
    assert arena.stats().live_count == len(others)


def test_dead_buffers_hold_neither_allocator_nor_stream(arena):
    stream = cm.Stream(cm.HOST)
    before = sys.getrefcount(arena), sys.getrefcount(stream)
    [arena.allocate(100, stream) for _ in range(10_000)]

    assert (sys.getrefcount(arena), sys.getrefcount(stream)) == before


def test_a_buffer_that_is_dropped_by_an_exception_leaves_it_alone(arena):
    with pytest.raises(ZeroDivisionError):
        _ = [arena.allocate(100), cm.Arena(cm.HOST).allocate(100), 1 / 0]

    assert arena.stats().used == 0


@pytest.mark.usefixtures("arena")
def test_a_cycle_through_a_subclass_is_collected():
    class Keeper(cm.Arena):
        pass

    keeper = Keeper(cm.HOST)
    keeper.allocate(100)
    keeper.kept = keeper.allocate(100)
    reference = weakref.ref(keeper)
    del keeper
    gc.collect()

    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((), TypeError),
        ((-5,), ValueError),
        ((5.0,), TypeError),
        ((5, 7), TypeError),
        ((5, None, 8), TypeError),
    ],
)
def test_bad_arguments_are_refused_with_memory_at_hand(arena, arguments, error):
    with pytest.raises(error):
        arena.allocate(*arguments)

    assert arena.stats().used == 0


@pytest.mark.parametrize(("size", "error"), [(-5, ValueError), (128 * MiB, cm.OutOfMemoryError)])
def test_a_failed_allocation_gives_its_dead_buffer_back_blank(arena, size, error):
    arena.limit, stream = 64 * MiB, cm.Stream(cm.HOST)
    held = [arena.allocate(100) for _ in range(5000)]  # the whole list, so that a lost one must be made again
    gc.collect()
    references, blocks = (sys.getrefcount(arena), sys.getrefcount(stream)), sys.getallocatedblocks()
    for _ in range(500):
        assert arena.allocate(100).size == 100
        with pytest.raises(error):
            arena.allocate(size, stream)
    gc.collect()

    assert sys.getallocatedblocks() - blocks < 250
    assert (sys.getrefcount(arena), sys.getrefcount(stream)) == references
    assert arena.stats().live_count == len(held)


def test_a_finalizer_that_runs_in_an_allocation_gets_other_dead_buffers(arena):
    class Garbage:
        def __del__(self):
            made.extend(arena.allocate(100) for _ in range(8))

    arena.limit, made, garbage = 64 * MiB, [], Garbage()
    garbage.cycle = garbage, arena.allocate(40 * MiB)
    gc.collect()  # Now it is old, so only the collection for lack of memory finds it.
    del garbage
    buffer = arena.allocate(30 * MiB)

    assert [each.size for each in (buffer, *made)] == [30 * MiB] + 8 * [100]
    del buffer, made[:]
    assert arena.stats().used == 0
