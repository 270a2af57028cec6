"""Sleep and wake: nothing is lost, and every address stays."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time

import pytest

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, contents, eventually, fill, full_cgroup, needs_pinned_pages
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _host_pages():
    needs_pinned_pages()


@pytest.fixture
def arena():
    pool = cm.Arena(0)
    cm.set_device_pool(0, pool)
    return pool


def filled(arena, size, byte, region=None, stream=None):
    with cm.region(region) if region else contextlib.nullcontext():
        buffer = arena.allocate(size, stream)
    fill(buffer, byte)
    return buffer


def held(arena):
    return arena.stats().reserved // MiB, arena.stats().on_host // MiB


def test_only_pages_with_live_bytes_move_and_they_stay_usable(arena):
    free = driver.free_memory()
    small, idle, large = filled(arena, 100, 1), filled(arena, 8 * MiB, 2), filled(arena, 30 * MiB, 3)
    del idle

    assert cm.sleep() == 40 * MiB
    assert held(arena) == (0, 32)
    assert not control.active() or driver.free_memory() == free
    assert (contents(small), contents(large)) == ({1}, {3})
    fill(small, 4)
    assert cm.sleep() == 0

    assert cm.wake() == 32 * MiB
    assert held(arena) == (32, 0)
    assert (contents(small), contents(large)) == ({4}, {3})
    assert cm.wake() == 0
    assert arena.stats().peak_on_host == 32 * MiB
    arena.reset_peaks()
    assert arena.stats().peak_on_host == 0


def test_regions_sleep_alone_and_dropped_contents_are_zeros(arena):
    weights, cache = filled(arena, 4 * MiB, 1, "weights"), filled(arena, 6 * MiB, 2, "cache")
    rest = filled(arena, 2 * MiB, 3)

    assert cm.sleep("cache", keep=False) == 6 * MiB
    assert (held(arena), driver.is_mapped(cache.ptr)) == ((6, 0), False)
    assert cm.sleep() == 6 * MiB
    assert cm.sleep(keep=False) == 0  # Nothing is awake.
    assert cm.wake("weights") == 4 * MiB
    assert held(arena) == (4, 2)
    assert cm.wake() == 8 * MiB
    assert (contents(weights), contents(cache), contents(rest)) == ({1}, {0}, {3})


def test_a_region_that_sleeps_can_be_dropped_by_name(arena):
    cache = filled(arena, 4 * MiB, 1, "cache")
    cm.sleep()
    cm.sleep("cache", keep=False)

    assert held(arena) == (0, 0)
    cm.wake()
    assert contents(cache) == {0}


def test_it_waits_for_queued_work_on_any_stream(arena):
    buffer, stream = filled(arena, 4 * MiB, 1), driver.create_stream()
    driver.synchronize(buffer.stream)
    arena.wait_timeout = 0
    with driver.Gate(stream).open_after(0.2):
        fill(buffer, 2, stream)
        cm.sleep()
    cm.wake()

    assert contents(buffer) == {2}
    driver.destroy_stream(stream)


def test_ctrl_c_ends_the_wait_with_nothing_moved(arena):
    buffer = filled(arena, 4 * MiB, 1)
    with driver.Gate(buffer.stream), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        cm.sleep()

    assert held(arena) == (4, 0)
    assert cm.sleep() == 4 * MiB


def test_a_graph_replays_afterwards_and_keeps_the_blocks_that_it_freed(arena):
    stream = cm.Stream(0)
    source, result = filled(arena, 2 * MiB, 1, stream=stream), filled(arena, 2 * MiB, 0, stream=stream)
    with driver.Capture(stream) as graph:
        scratch = arena.allocate(2 * MiB, stream)
        driver.copy(scratch.ptr, source.ptr, 2 * MiB, stream)
        driver.copy(result.ptr, scratch.ptr, 2 * MiB, stream)
        del scratch
    cm.sleep()
    cm.wake()
    other = filled(arena, 2 * MiB, 7, stream=stream)
    graph.launch()

    assert (contents(result), contents(other)) == ({1}, {7})
    graph.destroy()


@pytest.mark.parametrize("keep", [True, False])
def test_what_is_allocated_while_asleep_is_on_the_device(keep):
    arena = cm.Arena(0, limit="8MiB")
    kept, freed, large = filled(arena, 512, 1), filled(arena, 512, 2), filled(arena, 6 * MiB, 3)
    arena.sleep(keep=keep)
    del freed
    fresh = [filled(arena, 512, 4), filled(arena, 6 * MiB, 5)]

    assert held(arena)[0] == 8
    assert [contents(buffer) for buffer in fresh] == [{4}, {5}]
    del large, fresh[1]
    driver.synchronize(kept.stream)
    arena.trim_to(0)
    assert held(arena) == (2, 2 * keep)
    assert arena.wake() == 2 * MiB
    assert contents(kept) == {int(keep)}
    assert [arena.allocate(MiB // 2).size for _ in range(2)] and held(arena) == (4, 0)


@pytest.mark.simulated
def test_host_pages_go_back_after_a_wake_unless_they_are_kept(arena):
    buffer = filled(arena, 24 * MiB, 1)
    cm.sleep()
    cm.wake(keep_host=True)
    created, with_host_pages = control.calls("cuMemCreate"), control.live()
    cm.sleep()
    assert (control.calls("cuMemCreate"), held(arena)) == (created, (0, 24))
    cm.wake(keep_host=True)
    assert held(arena) == (24, 24)
    arena.trim_to(0)
    without = control.live()
    assert (held(arena), without != with_host_pages) == ((24, 0), True)

    cm.sleep()
    cm.wake()
    assert eventually(lambda: control.live() == without)
    assert contents(buffer) == {1}


def test_kept_host_pages_do_not_pile_up_when_sizes_change(arena):
    for size in (4, 6, 8, 10, 6, 4):
        buffer = filled(arena, size * MiB, size)
        cm.sleep()
        cm.wake(keep_host=True)
        assert contents(buffer) == {size}
        del buffer
        cm.sleep()

    assert arena.stats().peak_on_host == 10 * MiB


def test_too_little_host_memory_fails_before_anything_moves(arena, tmp_path):
    buffer = filled(arena, 24 * MiB, 1)
    with full_cgroup(tmp_path):
        with pytest.raises(cm.OutOfMemoryError, match=r"needs 24\.0 MiB of host memory, and 0 B can be had"):
            cm.sleep()
        assert (held(arena), contents(buffer)) == ((24, 0), {1})
        assert cm.sleep(keep=False) == 24 * MiB


def test_a_wake_that_does_not_fit_says_what_it_needs_and_can_be_repeated():
    arena = cm.Arena(0, limit="16MiB")
    first = filled(arena, 10 * MiB, 1, "first")
    arena.sleep("first")
    second = filled(arena, 10 * MiB, 2)
    message = r"takes 10\.0 MiB on device 0, and the limit leaves 6"
    with pytest.raises(cm.OutOfMemoryError, match=message) as caught:
        arena.wake()

    assert (caught.value.requested, held(arena), contents(first)) == (10 * MiB, (10, 10), {1})
    cycle = [second]
    cycle.append(cycle)
    del second, cycle
    assert arena.wake() == 10 * MiB
    assert (contents(first), arena.stats().peak_reserved) == ({1}, 16 * MiB)


@pytest.mark.simulated
def test_a_wake_on_a_full_device_trims_the_other_pools_first(arena):
    buffer, sibling = filled(arena, 64 * MiB, 1), cm.Arena(0)
    cm.sleep()
    in_the_way = sibling.allocate(64 * MiB)
    with driver.context():
        ptr = driver.get("cuMemAlloc", driver.free_memory() - 8 * MiB)
        with pytest.raises(cm.OutOfMemoryError, match=r"8\.0 MiB is free"):
            cm.wake()
        del in_the_way
        cm.wake()
        driver.call("cuMemFree", ptr)

    assert contents(buffer) == {1}


@pytest.mark.simulated
def test_other_threads_allocate_only_once_the_move_is_over(arena):
    buffer, made = filled(arena, 512, 1), []
    thread = threading.Thread(target=lambda: made.append(filled(cm.get_device_pool(0), 512, 2)))

    def meanwhile():
        thread.start()
        time.sleep(0.1)
        made.append("copying")

    control.before("cuMemcpyAsync", meanwhile)
    cm.sleep()
    thread.join()

    assert made[0] == "copying"
    assert (held(arena), contents(made.pop()), contents(buffer)) == ((2, 2), {2}, {1})


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("failing", "times"), [("sleep", 1), ("drop", 1), ("wake", 1), ("sleep", None), ("wake", None)]
)
def test_a_fault_at_any_driver_call_loses_nothing(failing, times):
    """A lasting fault is of one function, apart from those without which nothing can be undone."""
    lasting = ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyAsync", "cuMemsetD8Async"]
    failures = 0
    for function in [None] if times else lasting:
        for after in itertools.count():
            arena = cm.Arena(0, limit="16MiB")
            kept, dropped = filled(arena, 4 * MiB, 1, "kept"), filled(arena, 4 * MiB, 2, "dropped")
            kept.stream.synchronize()
            arena.trim_to(0)  # so that the last round's arena is gone before the fault
            steps = {
                "sleep": lambda pool: pool.sleep("kept"),
                "drop": lambda pool: pool.sleep("dropped", keep=False),
                "wake": lambda pool: pool.wake(keep_host=True),
            }
            for name, step in steps.items():
                if name == failing:
                    when = {"after": after, "times": times, "spare": control.IRREVERSIBLE}
                    with control.fail(function, "UNKNOWN", **when) as fault:
                        try:
                            step(arena)
                        except cm.Error:
                            failures += 1
                    assert times is None or contents(kept) == {1}
                    if after % 2 and name == "sleep":
                        arena.wake()
                step(arena)
            assert (contents(kept), contents(dropped), held(arena)[0]) == ({1}, {0}, 8), fault.function
            if not fault.fired:
                break
    assert failures


@pytest.mark.simulated
@pytest.mark.parametrize("failing", ["sleep", "wake"])
def test_a_page_that_gets_no_access_and_then_cannot_be_unmapped_is_not_lost(arena, failing):
    buffer = filled(arena, 2 * MiB, 7)
    if failing == "wake":
        arena.sleep()

    # The first of these calls are for the copy's alias and the page that leaves.
    with (
        control.fail("cuMemSetAccess", "UNKNOWN", after=1),
        control.fail("cuMemUnmap", "UNKNOWN", after=1, times=3),
        pytest.raises(cm.CudaError),
    ):
        getattr(arena, failing)()
    arena.wake()

    assert (contents(buffer), held(arena)) == ({7}, (2, 0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("debug", [False, True])
def test_random_programs_keep_their_contents(seed, debug):
    choose, arena = random.Random(seed), cm.Arena(0, limit="64MiB", debug=debug)
    streams, live, dropped = [cm.Stream(0), cm.Stream.default(0)], {}, set()
    for name in "ab":
        cm.region(name)
    for step in range(120):
        action, name = choose.random(), choose.choice(["a", "b", None])
        if action < 0.45 and len(live) < 10:
            size, byte = choose.choice([300, 700_000, 2 * MiB + 256, 3 * MiB]), step + 1
            live[filled(arena, size, byte, name, choose.choice(streams))] = (name, byte)
        elif action < 0.75 and live:
            buffer = choose.choice(list(live))
            assert buffer in dropped or contents(buffer) == {live[buffer][1]}
            del live[buffer]
            buffer.close()
        elif action < 0.83:
            arena.sleep(*filter(None, [name]))
            assert name or arena.stats().reserved == 0
        elif action < 0.87 and name:
            arena.sleep(name, keep=False)
            dropped |= {buffer for buffer in live if live[buffer][0] == name}
            live = {buffer: (tag, 0 if tag == name else byte) for buffer, (tag, byte) in live.items()}
        elif action < 0.95:
            arena.wake(*filter(None, [name]), keep_host=action < 0.9)
            dropped -= {buffer for buffer in live if name in (None, live[buffer][0])}
        else:
            arena.trim_to(0)
    arena.wake()

    assert [contents(buffer) for buffer in live] == [{byte} for _, byte in live.values()]
    assert not debug or arena.overruns() == []
    for buffer in live:
        buffer.close()


@pytest.mark.multi_gpu
def test_every_device_sleeps_and_peers_keep_their_access(tmp_path):
    arenas = [cm.Arena(0), cm.Arena(1)]
    buffers = [filled(arena, 2 * MiB, 5, "a") for arena in arenas]
    for arena in arenas:
        cm.set_device_pool(arena.device, arena)
    with full_cgroup(tmp_path), pytest.raises(cm.OutOfMemoryError, match=r"2 devices need 4\.0 MiB"):
        cm.sleep()
    dropped = filled(arenas[0], 2 * MiB, 6, "b")
    cm.sleep("b", keep=False)
    assert cm.sleep("a") == 4 * MiB
    arenas[0].enable_access_from(1)
    assert cm.wake() == 6 * MiB

    seen = [set(driver.read(each.ptr, 64, cm.Stream.default(1), 1)) for each in (*buffers, dropped)]
    assert seen == [{5}, {5}, {0}]


def test_an_unknown_name_lists_the_known_ones(arena):
    cm.region("known")
    for call in (cm.sleep, cm.wake, arena.sleep, arena.wake):
        with pytest.raises(ValueError, match=r"no region is named 'nope'; the names are .*'known'"):
            call("nope")
        with pytest.raises(TypeError, match="must be text, not list"):
            call(["known"])


@pytest.mark.parametrize("make", [lambda: cm.MemPool(0), lambda: cm.Arena(upstream=cm.MemPool(0))])
def test_a_pool_that_cannot_sleep_names_one_that_can(make):
    cm.set_device_pool(0, make())
    with pytest.raises(cm.UnsupportedError, match="cuda-arena"):
        cm.sleep()
    assert cm.wake() == 0
    with pytest.raises(cm.UnsupportedError, match="on the host"):
        cm.Arena(cm.HOST).sleep()


def test_a_capture_in_progress_is_an_error_that_it_survives(arena):
    stream = driver.create_stream(blocking=True)
    buffer = filled(arena, 512, 1)
    with driver.Capture(stream) as graph:
        fill(buffer, 2, stream)
        with pytest.raises(cm.Error, match="end the capture first"):
            cm.sleep()
    graph.launch()

    assert contents(buffer, stream) == {2}
    graph.destroy()
    driver.destroy_stream(stream)


def test_an_announced_capture_is_an_error_too(arena):
    buffer = filled(arena, 512, 1, stream=cm.Stream(0))
    with pytest.raises(cm.Error, match="end the capture first"):
        cm.ops.with_context(lambda context: cm.ops.value(cm.sleep())).graph(buffer.stream)

    assert (held(arena), contents(buffer)) == ((2, 0), {1})


def test_several_ranks_are_warned_of_nccl(arena, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="NCCL_GRAPH_REGISTER=0") as caught:
        cm.sleep()
        monkeypatch.setenv("NCCL_GRAPH_REGISTER", "0")
        cm.sleep()
    assert len(caught) == 1


def test_forking_and_exiting_while_asleep():
    source = """
        import os
        arena = cm.Arena(0)
        with cm.region("cache"):
            cache = arena.allocate(1 << 22)
        buffer, raw = arena.allocate(1 << 22), arena.allocate_raw(512)
        arena.sleep()
        arena.wake()
        arena.sleep("cache", keep=False)
        arena.sleep()
        if not os.fork():
            del buffer, cache
            try:
                arena.wake()
            except cm.Error as error:
                print("forked" in str(error))
            raise SystemExit
        print(os.wait()[1], arena.stats().reserved)
    """
    assert run_python(source).split() == ["True", "0", "0"]


def test_a_page_on_the_host_is_still_device_memory_to_a_pointer_query(arena):
    buffer = filled(arena, 512, 1)
    cm.sleep()

    assert cm.memory_type_of(buffer.ptr) == "cuda"


def test_more_pages_than_one_batch_each_keep_their_own_contents(arena):
    buffer = arena.allocate(560 * MiB)
    marks = {buffer.ptr + offset: offset // MiB % 251 for offset in range(0, buffer.size, 7 * MiB)}
    for address, byte in marks.items():
        driver.fill(address, 1, byte, buffer.stream)
    cm.sleep()
    cm.wake()

    assert {address: driver.read(address, 1, buffer.stream)[0] for address in marks} == marks


@pytest.mark.multi_gpu
def test_no_device_moves_if_a_later_one_must_refuse(arena):
    second = cm.Arena(1)
    cm.set_device_pool(1, second)
    buffers = filled(arena, 512, 1), filled(second, 512, 2, stream=cm.Stream(1))
    with pytest.raises(cm.Error, match="end the capture first"):
        cm.ops.with_context(lambda context: cm.ops.value(cm.sleep())).graph(buffers[1].stream)
    pins = Pins(second, buffers[1].ptr, 512)
    with pytest.raises(cm.Error, match="shared with another process"):
        cm.sleep()

    assert (held(arena), held(second), pins.sizes) == ((2, 0), (2, 0), [2 * MiB])
