"""Overflow: host pages stand in for the shortfall, and for no more."""

import contextlib
import gc
import itertools
import random
import re
import time

import pytest

import cymempool as cm
from cymempool._cli import main, reporter
from cymempool._trace.explain import explain
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, contents, eventually, fill, full_cgroup, needs_pinned_pages, running
from tests.support.processes import finish, run_python, start_python

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:device 0 is full")]

HOST_MEMORY = 1  # CU_MEMORYTYPE_HOST


@pytest.fixture(autouse=True)
def _host_pages():
    needs_pinned_pages()


@pytest.fixture
def arena():
    return cm.Arena(0, limit="16MiB", overflow="16MiB")


def held(arena):
    return arena.stats().reserved // MiB, arena.stats().on_host // MiB


def on_host(buffer):
    """The MiB of a buffer that the driver says are on the host."""
    starts = range(buffer.ptr, buffer.ptr + buffer.size, MiB)
    return sum(driver._pointer_attribute(start, 2) == HOST_MEMORY for start in starts)


def test_only_the_shortfall_goes_to_the_host_with_one_warning(arena):
    first = arena.allocate(10 * MiB)
    assert held(arena) == (10, 0)
    with pytest.warns(RuntimeWarning, match="host memory now stands in") as caught:
        second, third = arena.allocate(10 * MiB), arena.allocate(2 * MiB)
    for byte, buffer in enumerate((first, second, third)):
        fill(buffer, byte)

    assert (len(caught), held(arena), arena.stats().used) == (1, (16, 6), 22 * MiB)
    assert [on_host(buffer) for buffer in (first, second, third)] == [0, 4, 2]
    assert [contents(buffer) for buffer in (first, second, third)] == [{0}, {1}, {2}]


def test_it_comes_after_every_other_step_which_are_not_repeated():
    asked, collections = [], []
    arena = cm.Arena(0, limit="16MiB", overflow="64MiB", on_out_of_memory=asked.append)
    cycle = [arena.allocate(12 * MiB)]
    cycle.append(cycle)
    del cycle
    buffers = [arena.allocate(16 * MiB)]
    assert (held(arena), asked) == ((16, 0), [])
    buffers.append(arena.allocate(2 * MiB))
    assert (held(arena), asked) == ((16, 2), [2 * MiB])

    elsewhere, began = cm.Stream(0), time.monotonic()
    gc.callbacks.append(lambda phase, info: collections.append(info["generation"]))
    with driver.Gate(elsewhere):
        arena.allocate(2 * MiB, elsewhere).close()
        buffers += [arena.allocate(2 * MiB) for _ in range(5)]
    gc.callbacks.pop()
    assert time.monotonic() - began < arena.wait_timeout
    assert 2 not in collections


@pytest.mark.simulated
def test_steps_that_overflow_settle_and_make_no_more_pages(arena):
    def step():
        buffers = [arena.allocate(size * MiB) for size in (5, 6, 3, 6, 2)]
        del buffers[3]
        buffers.append(arena.allocate(4 * MiB))
        return sum(map(on_host, buffers))

    for _ in range(3):
        step()
    calls = control.calls("cuMemCreate"), control.calls("cuMemMap")

    assert step() <= 6
    assert (calls, held(arena)) == ((control.calls("cuMemCreate"), control.calls("cuMemMap")), (16, 6))


def test_the_device_is_preferred_after_a_spike_and_the_host_pages_go_by_themselves(arena):
    spike = [arena.allocate(2 * MiB) for _ in range(12)] + [arena.allocate(512)]
    assert held(arena) == (16, 10)
    del spike
    after = [arena.allocate(512), *(arena.allocate(2 * MiB) for _ in range(7))]

    assert [on_host(buffer) for buffer in after] == [0] * 8
    assert held(arena) == (16, 10)
    assert eventually(lambda: held(arena) == (16, 0), seconds=15)


def test_a_block_that_stays_comes_back_at_wake_as_far_as_it_fits(arena):
    in_the_way, survivor = [arena.allocate(4 * MiB) for _ in range(4)], arena.allocate(8 * MiB)
    fill(survivor, 7)
    assert arena.wake() == 0
    del in_the_way[0]
    assert (arena.wake(), on_host(survivor)) == (4 * MiB, 4)
    del in_the_way

    assert (arena.wake(), on_host(survivor), held(arena)[1], contents(survivor)) == (4 * MiB, 0, 0, {7})


def test_past_its_bound_comes_the_usual_error_and_nothing_changes(arena):
    buffer = arena.allocate(24 * MiB)
    with pytest.raises(cm.OutOfMemoryError, match=r"8\.0 MiB on the host.*overflow of 16\.0 MiB is not"):
        arena.allocate(10 * MiB)

    assert held(arena) == (16, 8)
    assert on_host(arena.allocate(8 * MiB)) == 8 == on_host(buffer)


def test_it_is_bounded_by_the_cgroup(arena, tmp_path):
    with full_cgroup(tmp_path), pytest.raises(cm.OutOfMemoryError, match="the host has no room"):
        arena.allocate(20 * MiB)

    assert held(arena)[1] == 0


def test_the_error_says_when_it_would_have_helped():
    arena = cm.Arena(0, limit="16MiB")
    with pytest.raises(cm.OutOfMemoryError, match=r"with overflow, about 4\.0 MiB of host memory"):
        arena.allocate(20 * MiB)
    with pytest.raises(cm.OutOfMemoryError) as caught:
        arena.allocate(1 << 46)
    assert "overflow" not in str(caught.value)


@pytest.mark.simulated
def test_on_a_full_device_the_headroom_stays_free():
    arena = cm.Arena(0, overflow="64MiB")
    arena.headroom = headroom = driver.free_memory() - 8 * MiB
    buffer = arena.allocate(20 * MiB)

    assert (on_host(buffer), driver.free_memory()) == (12, headroom)


@pytest.mark.simulated
@pytest.mark.parametrize("function", ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemGetInfo"])
def test_after_a_fault_the_next_request_works(function):
    for after in itertools.count():
        arena = cm.Arena(0, limit="4MiB", overflow="6MiB")
        with control.fail(function, "UNKNOWN", after=after) as fault:
            try:
                arena.allocate(10 * MiB).close()
            except cm.CudaError:
                assert fault.fired
        assert (on_host(arena.allocate(10 * MiB)), held(arena)) == (6, (4, 6))
        if not fault.fired:
            break


@pytest.mark.parametrize("debug", [False, True])
def test_threads_that_overflow_keep_their_contents_and_both_bounds(debug):
    arena = cm.Arena(0, limit="12MiB", overflow="64MiB", release_after=0, debug=debug)
    seeds = itertools.count()

    def work():
        choose, stream, live = random.Random(next(seeds)), cm.Stream(0), []
        with cm.region(choose.choice("ab")):
            for byte in choose.sample(range(256), 12):
                size = choose.choice([300, 900_000, 3 * MiB + 256, 5 * MiB])
                live.append((arena.allocate(size, stream), byte))
                fill(*live[-1])
                if len(live) > 3:
                    buffer, wanted = live.pop(choose.randrange(4))
                    assert contents(buffer) == {wanted}

    with running(work, threads=2):
        for _ in range(3):
            work()

    assert arena.stats().peak_reserved <= 12 * MiB
    assert 0 < arena.stats().peak_on_host <= 64 * MiB


def test_without_python_the_warning_is_printed():
    source = """
        import warnings
        warnings.simplefilter("error")
        print(cm.Arena(0, limit="2MiB", overflow="8MiB").allocate(1 << 22).size)
    """
    output, errors = finish(start_python(source), quiet=False)
    assert (output, errors.count("cymempool: device 0 is full")) == ("4194304\n", 1)


def test_the_setting_is_a_size_and_is_refused_where_it_cannot_work(arena):
    for bad, error in (("lots", ValueError), (-1, ValueError), (0.5, TypeError)):
        with pytest.raises(error):
            arena.overflow = bad
    assert (arena.overflow, cm.Arena(0).overflow) == (16 * MiB, None)
    with pytest.raises(cm.UnsupportedError, match="cuda-arena"):
        cm.Arena(upstream=cm.MemPool(0), overflow="1GiB")
    with pytest.raises(cm.UnsupportedError, match="on the host"):
        cm.Arena(cm.HOST, overflow="1GiB")
    if control.active() and driver.version() >= 12090:
        control.set_attribute(0, "host_numa_pages", 0)
        with pytest.raises(cm.UnsupportedError, match="needs host pages"):
            cm.Arena(0, overflow="1GiB")


def test_overflowed_memory_that_sleeps_is_spared_when_the_rest_is_dropped(arena):
    with cm.region("weights"):
        weights = arena.allocate(20 * MiB)
    fill(weights, 3)
    assert (arena.sleep("weights"), held(arena)) == (16 * MiB, (0, 20))
    arena.sleep(keep=False)

    assert (arena.wake("weights"), held(arena), contents(weights)) == (16 * MiB, (16, 4), {3})
    arena.limit = None
    assert (arena.wake(), held(arena), contents(weights)) == (4 * MiB, (20, 0), {3})


def test_dropped_memory_that_had_overflowed_wakes_on_the_host_again(arena, tmp_path):
    buffer = arena.allocate(20 * MiB)
    fill(buffer, 3)
    assert (arena.sleep(keep=False), held(arena)) == (16 * MiB, (0, 0))
    with full_cgroup(tmp_path), pytest.raises(cm.OutOfMemoryError, match="nor on the host"):
        arena.trim_to(0), arena.wake()

    assert (arena.wake(), held(arena), on_host(buffer), contents(buffer)) == (16 * MiB, (16, 4), 4, {0})


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_that_overflow_and_sleep_keep_their_contents(seed):
    choose, arena = random.Random(seed), cm.Arena(0, limit="10MiB", overflow="128MiB")
    live, dropped = {}, set()
    cm.region("a"), cm.region("b")
    for byte in range(1, 80):
        action, name = choose.random(), choose.choice("ab")
        if action < 0.5 and len(live) < 8:
            with cm.region(name):
                buffer = arena.allocate(choose.choice([300, 700_000, 2 * MiB + 256, 5 * MiB]))
            fill(buffer, byte)
            live[buffer] = name, byte
        elif action < 0.7 and live:
            buffer = choose.choice(list(live))
            assert buffer in dropped or contents(buffer) == {live[buffer][1]}
            del live[buffer]
            buffer.close()
        elif action < 0.8:
            arena.sleep(name)
        elif action < 0.85:
            arena.sleep(name, keep=False)
            dropped |= {buffer for buffer in live if live[buffer][0] == name}
            live = {buffer: (tag, 0 if tag == name else byte) for buffer, (tag, byte) in live.items()}
        else:
            with contextlib.suppress(cm.OutOfMemoryError):
                arena.wake(name, keep_host=action < 0.9)
                dropped -= {buffer for buffer in live if live[buffer][0] == name}
    assert arena.stats().peak_reserved <= 10 * MiB
    arena.limit = None
    arena.wake()

    assert [(contents(each), on_host(each)) for each in live] == [({byte}, 0) for _, byte in live.values()]
    for buffer in live:
        buffer.close()


@pytest.mark.simulated
def test_it_stops_when_others_take_the_hosts_room_meanwhile(tmp_path):
    arena = cm.Arena(0, limit=0, overflow="1GiB")
    with contextlib.ExitStack() as stack, pytest.raises(cm.OutOfMemoryError):
        control.before("cuMemCreate", lambda: stack.enter_context(full_cgroup(tmp_path)))
        arena.allocate(128 * MiB)

    assert arena.stats().peak_on_host <= 64 * MiB


def advice(error_of):
    """What a report says of the request that `error_of` makes."""
    cm.watch()
    try:
        with pytest.raises(cm.OutOfMemoryError) as caught:
            error_of()
        findings = explain(reporter._own_profile())
    finally:
        reporter.stop_reporting()
    return str(caught.value), " ".join(sentence for finding in findings for sentence in finding.advice)


@pytest.mark.simulated
def test_the_overflow_that_a_report_advises_is_enough_and_can_be_had(tmp_path):
    slabs, arena = cm.Arena(upstream=cm.create_allocator("cuda", 0)), cm.Arena(0, overflow="64MiB")
    arena.headroom, free = 0, driver.free_memory()
    with slabs.allocate(free - 8 * MiB):
        assert re.fullmatch(r"Keep at least [^-]*", advice(lambda: slabs.allocate(16 * MiB))[1])
    slabs.trim_to(0)
    _buffer = arena.allocate(free + 64 * MiB)
    with full_cgroup(tmp_path):
        assert re.fullmatch(r"Keep at least [^-]*", advice(lambda: arena.allocate(16 * MiB))[1])
    said = advice(lambda: arena.allocate(16 * MiB))[1]
    arena.overflow = re.search(r"Keep at least 16\.0 MiB .*--overflow (\w+)", said)[1]

    assert on_host(arena.allocate(16 * MiB)) == 16


def test_what_sleeps_is_not_blamed_for_a_failure():
    arena = cm.Arena(0, limit="16MiB")
    _asleep = arena.allocate(14 * MiB)
    arena.sleep()
    _awake = arena.allocate(10 * MiB)

    assert "live data does not fit: 18.0 MiB is needed" in advice(lambda: arena.allocate(8 * MiB))[0]


def test_traces_and_reports_say_how_much_was_on_the_host(arena, tmp_path, capsys):
    cm.set_device_pool(0, arena)
    with cm.record_trace(tmp_path / "log.csv"), cm.region("table"):
        _buffer = arena.allocate(20 * MiB)
    assert main(["report", str(tmp_path / "log.csv")]) == 0
    assert re.search(r"Peak on the host +4\.0 MiB", capsys.readouterr().out)
    cm.report()

    assert re.search(r"Peak on the host +4\.0 MiB.*\nOn the host now +4\.0 MiB", capsys.readouterr().out)
    assert cm.usage()[0].regions == {"table": 20 * MiB}


def test_under_nccl_nothing_is_unmapped_unasked():
    source = """
        import os, time, warnings
        from tests.support.memory import MiB, eventually
        os.environ["WORLD_SIZE"] = "2"
        cm.install("cuda-arena", libraries=())
        arena = cm.Arena(0, limit="8MiB", overflow="8MiB")
        cm.ops.value(0).graph(cm.Stream(0))
        idle, kept = arena.allocate(4 * MiB), arena.allocate(4 * MiB)
        address = idle.ptr
        del idle
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            large = arena.allocate(6 * MiB)
            arena.release_after = 0
            time.sleep(0.5)
        print(driver.is_mapped(address), sum("release_after has no" in str(each.message) for each in caught))
    """
    assert run_python(source).split() == ["True", "1"]


@pytest.mark.simulated
@pytest.mark.parametrize("keep", [True, False])
def test_a_fault_at_any_call_of_a_wake_with_overflowed_pages_loses_nothing(keep):
    for after in itertools.count():
        arena = cm.Arena(0, limit="2MiB", overflow="4MiB")
        buffer = arena.allocate(6 * MiB)
        fill(buffer, 3)
        arena.sleep(keep=keep)
        arena.limit = "4MiB"
        failing = control.fail(None, "UNKNOWN", after=after, spare=control.IRREVERSIBLE)
        with failing as fault, contextlib.suppress(cm.Error):
            arena.wake(keep_host=True)
        arena.wake()
        assert (contents(buffer), on_host(buffer), held(arena)[0]) == ({3 * keep}, 2, 4), fault.function
        if not fault.fired:
            break
