"""The hooks with no PyTorch: pools, figures and failures."""

import ctypes
import functools
import gc
import random
import weakref
from types import SimpleNamespace

import pytest

import cymempool as cm
from cymempool._core import out_of_memory
from cymempool._core.usage import holdings
from cymempool.integrations._torch import plain, settings
from tests.integrations import torch_hooks as hooks
from tests.integrations.torch_hooks import DEFAULT, Stream, allocate, call, free, stats, table
from tests.integrations.torch_worker import in_worker, worker  # noqa: F401
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, foreign_stream, needs_pinned_pages, running
from tests.support.processes import finish, run_python, start_python

pytestmark = pytest.mark.gpu

PRELUDE = "from tests.integrations.torch_hooks import *\n"


@pytest.fixture(autouse=True)
def no_external_streams_afterwards():
    yield
    driver.open_all_gates()
    hooks.forget_external_streams()


@pytest.fixture
def pool():
    cm.set_device_pool(0, cm.Arena(0, limit=64 * MiB))
    return cm.get_device_pool(0)


@pytest.fixture
def set_fraction():
    with driver.context():
        total = driver.get("cuDeviceTotalMem", 0)
    yield lambda size: call(table.set_fraction, 1 if size is None else size / total, 0)
    call(table.set_fraction, 1, 0)


def test_first_allocation_registers_a_pool():
    ptr = allocate(MiB)

    assert cm.get_device_pool(0).stats().used == holdings()[0]["torch"][0] == MiB
    assert free(ptr) == hooks.OK
    assert cm.get_device_pool(0).stats().used == 0


def test_any_allocator_serves_with_the_alignment_of_pytorch(device_allocator):
    cm.set_device_pool(0, device_allocator)
    with device_allocator.allocate(256):
        ptrs = [allocate(size) for size in (1, 700, MiB)]
        driver.fill(ptrs[2], MiB, 7, driver.LEGACY)

        assert [ptr % 512 for ptr in ptrs] == [0, 0, 0]
        assert set(driver.read(ptrs[2], MiB, driver.LEGACY)) == {7}
        assert {free(ptr) for ptr in ptrs} == {hooks.OK}
    assert device_allocator.stats().used == 0


def test_size_0_is_pointer_0_and_makes_no_pool():
    assert allocate(0) == 0
    assert free(None) == call(table.record_stream, None, DEFAULT) == hooks.OK
    assert cm.get_device_pool(0) is None


def test_a_replaced_pool_lives_until_its_last_tensor_is_freed():
    cm.set_device_pool(0, cm.Arena(0))
    first, old = allocate(MiB), weakref.ref(cm.get_device_pool(0))
    cm.set_device_pool(0, cm.Arena(0))
    second = allocate(2 * MiB)
    gc.collect()

    assert (old().stats().used, cm.get_device_pool(0).stats().used) == (MiB, 2 * MiB)
    assert stats().reserved.current.bytes == old().stats().reserved + cm.get_device_pool(0).stats().reserved
    free(first)
    assert old().stats().used == 0
    free(allocate(1))
    assert old() is None
    free(second)


def test_using_pool_is_not_followed(pool):
    with cm.using_pool(cm.Arena(0)):
        free(allocate(MiB))

    assert pool.stats().total_count == 1


def test_threads_allocate_while_the_pool_is_replaced():
    def churn():
        ptrs = [allocate(4096) for _ in range(8)]
        assert {free(ptr) for ptr in ptrs} == {hooks.OK}

    before = stats().allocated.current.count
    with running(churn, threads=3):
        for _ in range(20):
            cm.set_device_pool(0, pool := cm.Arena(0))
            ptr = allocate(MiB)
            assert pool.stats().used >= MiB
            free(ptr)

    assert stats().allocated.current.count == before


def test_foreign_pointers_are_left_alone(pool):
    segment = allocate(MiB, hook=table.allocate_segment)
    with pool.allocate(MiB) as buffer:
        for ptr in (buffer.ptr, segment, segment + 1):
            assert free(ptr) == call(table.record_stream, ptr, DEFAULT) == hooks.NOT_OURS
        assert pool.stats().used == 2 * MiB
    table.free_segment(segment, None)


def test_a_wrong_size_at_the_free_is_ignored(pool):
    first, second = hooks.plain_allocate(MiB, 0, None), hooks.plain_allocate(MiB, 0, None)
    hooks.plain_free(first, 8 * MiB, 5, 12345)

    assert pool.stats().used == MiB
    hooks.plain_free(second, 0, 0, None)
    assert pool.stats().used == 0


def test_figures_count_tensors_only_and_can_be_reset(pool):
    table.reset_peaks(0)
    table.reset_totals(0)
    kept = allocate(1000)
    with pool.allocate(MiB):
        free(allocate(8 * MiB))
        table.count_private(0, hooks.Amount(1, 512, 4), hooks.Amount(1, 512, 4), 0)

    figures = stats().allocated
    assert (figures.current.count, figures.current.bytes, figures.current.requested) == (2, 1536, 1004)
    assert (figures.peak.bytes, figures.added.count, figures.removed.bytes) == (8 * MiB + 1024, 3, 8 * MiB)
    table.count_private(0, hooks.Amount(0, 0, 0), hooks.Amount(0, 0, 0), 0)
    table.empty_cache()
    assert stats().reserved.current.bytes == 2 * MiB < stats().reserved.peak.bytes
    table.reset_peaks(0)
    assert (stats().allocated.peak.bytes, stats().reserved.peak.bytes) == (1024, 2 * MiB)
    assert holdings()[0]["torch"][1] > 8 * MiB
    free(kept)


def test_largest_block_can_be_had(pool):
    kept = allocate(20 * MiB)

    assert table.largest_block(0) == 44 * MiB
    free(allocate(44 * MiB))
    free(kept)


@pytest.mark.filterwarnings("ignore:device 0 is full")
def test_cudnn_is_offered_the_device_alone_and_its_probes_do_not_overflow(pool):
    needs_pinned_pages()
    pool.overflow = "1GiB"
    asleep = allocate(40 * MiB)
    pool.sleep()
    assert table.largest_block(0) == 64 * MiB
    table.bar_overflow(True)
    try:
        with pytest.raises(hooks.OutOfMemory):
            allocate(70 * MiB)
    finally:
        table.bar_overflow(False)
    overflowed = allocate(70 * MiB)

    assert table.largest_block(0) == MiB
    free(asleep), free(overflowed)


def test_empty_cache_waits_for_queued_work(pool):
    ptr = allocate(8 * MiB)
    with driver.Gate(driver.LEGACY).open_after(0.05):
        free(ptr)
        table.empty_cache()

        assert pool.stats().reserved == 0


@pytest.mark.parametrize("size", [60 * MiB, 1 << 47, (1 << 64) - 1])
def test_out_of_memory_has_the_text_of_our_own_error(pool, size):
    kept, errors, retries = allocate(8 * MiB), [], stats().retries
    out_of_memory.listeners.append(lambda error: errors.append(str(error)))
    try:
        with pytest.raises(hooks.OutOfMemory, match=r"held by torch 8\.0 MiB") as caught:
            allocate(size)
    finally:
        out_of_memory.listeners.pop()

    assert [str(caught.value)] == [f"CUDA out of memory. {text}" for text in errors]
    assert stats().retries == retries + (size < 2**47)  # No pool is asked for more.
    free(kept)
    free(allocate(60 * MiB))


def test_a_plain_hook_throws(pool):
    assert hooks.plain_allocate(65 * MiB, 0, None) is None
    assert hooks.thrown.pop().startswith("CUDA out of memory. cannot allocate 65.0 MiB")


@pytest.mark.simulated
def test_a_plain_hook_that_cannot_record_a_stream_throws(pool):
    ptr = hooks.plain_allocate(MiB, 0, None)
    with foreign_stream() as stream, control.fail("cuStreamGetCtx", "INVALID_HANDLE"):
        hooks.plain_record_stream(ptr, stream.handle)
    free(ptr)

    assert "CUDA_ERROR_INVALID_HANDLE" in hooks.thrown.pop()


def test_garbage_of_another_library_is_collected_first(pool):
    gc.disable()
    try:
        cycle = [pool.allocate(40 * MiB)]
        cycle.append(cycle)
        del cycle

        assert free(allocate(40 * MiB)) == hooks.OK
    finally:
        gc.enable()


def test_other_failures_are_not_out_of_memory(pool):
    pool.close()

    with pytest.raises(hooks.HookError, match=r"^cymempool: .*closed Arena") as caught:
        allocate(MiB)
    assert caught.type is hooks.HookError


def test_the_fraction_lowers_the_limit_of_an_arena_and_puts_it_back(pool, set_fraction):
    set_fraction(16 * MiB)

    assert pool.limit == pytest.approx(16 * MiB, abs=1)
    with pytest.raises(hooks.OutOfMemory, match="set_per_process_memory_fraction allows 16"):
        allocate(18 * MiB)
    set_fraction(128 * MiB)
    assert pool.limit == 64 * MiB
    set_fraction(None)
    assert table.get_fraction(0) == 1


def test_the_fraction_holds_for_a_later_pool_of_any_kind(set_fraction):
    set_fraction(16 * MiB)
    cm.set_device_pool(0, cm.MemPool(0))
    kept = allocate(10 * MiB)

    with pytest.raises(hooks.OutOfMemory, match="fraction"):
        allocate(10 * MiB)
    free(kept)
    free(allocate(10 * MiB))


@pytest.mark.multi_gpu
def test_peer_access_is_granted_on_earlier_and_later_pools(pool):
    kept = allocate(MiB)
    cm.set_device_pool(0, cm.Arena(0))
    call(table.grant_access, 0, 1)
    cm.set_device_pool(0, later := cm.MemPool(0))
    free(allocate(MiB))

    assert pool.is_accessible_from(1)
    assert later.is_accessible_from(1)
    free(kept)


@pytest.mark.multi_gpu
def test_peer_access_reaches_the_default_pool_behind_earlier_tensors():
    cm.set_device_pool(0, cm.create_allocator("cuda-async", 0))
    kept, default = allocate(MiB), cm.MemPool.default(0)
    default.disable_access_from(1)
    cm.set_device_pool(0, cm.Arena(0))

    call(table.grant_access, 0, 1)
    was_granted = default.is_accessible_from(1)
    default.disable_access_from(1)
    free(kept)

    assert was_granted


@pytest.mark.multi_gpu
def test_plain_hooks_open_the_devices_in_use_to_each_other(monkeypatch):
    monkeypatch.setattr(settings, "told_of_peers", False)
    monkeypatch.setattr(settings, "_devices", set())
    for device in (0, 1):
        hooks.plain_free(hooks.plain_allocate(MiB, device, None), MiB, device, None)

    assert cm.get_device_pool(0).is_accessible_from(1)
    assert cm.get_device_pool(1).is_accessible_from(0)


@pytest.mark.multi_gpu
@pytest.mark.parametrize("plain", [False, True])
def test_the_default_stream_of_another_device_is_another_stream(pool, plain):
    hooks.plain_free(hooks.plain_allocate(1, 1, None), 1, 1, None)
    ptr = hooks.plain_allocate(8 * MiB, 0, None)
    with driver.Gate(driver.LEGACY, device=1):
        if plain:
            hooks.plain_record_stream(ptr, None)
        else:
            call(table.record_stream, ptr, Stream(None, 1, True))
        free(ptr)
        other = allocate(8 * MiB)

        assert other != ptr
    free(other)


def test_a_trace_names_the_line_though_the_gil_was_released(pool, tmp_path):
    with cm.record_trace(tmp_path / "trace.csv", stacks=True):
        ptr = hooks.plain_allocate(MiB, 0, None)
    free(ptr)

    row = (tmp_path / "trace.csv").read_text().splitlines()[1]
    assert ",torch," in row
    assert "in test_a_trace_names_the_line" in row


def test_a_trace_gives_gradients_to_the_line_that_waits_for_them(pool, tmp_path):
    libc, thread, ptr = ctypes.CDLL(None), ctypes.c_ulong(), []
    # A partial has no frame, so this thread is known to Python and has none, like autograd's.
    work = ctypes.CFUNCTYPE(None)(
        functools.partial(ptr.extend, map(hooks.plain_allocate, [MiB], [0], [None]))
    )

    def _engine_run_backward():
        libc.pthread_create(ctypes.byref(thread), None, work, None)
        libc.pthread_join(thread, None)

    with cm.record_trace(tmp_path / "trace.csv", stacks=True):
        _engine_run_backward()
    free(*ptr)

    assert "in _engine_run_backward" in (tmp_path / "trace.csv").read_text()


def test_in_a_forked_child_a_free_does_nothing_and_an_allocation_names_the_fork():
    source = """
import os
ptr, pool = allocate(4096), cm.get_device_pool(0)
if os.fork() == 0:
    table.empty_cache()
    print(free(ptr), pool.stats().used, flush=True)
    try:
        allocate(4096)
    except HookError as error:
        print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""

    first, second = run_python(PRELUDE + source).splitlines()

    assert first == "0 4096"
    assert "forked" in second


def test_exit_with_live_tensors_and_a_busy_thread():
    source = """
import threading
kept, stream, busy = allocate(4096), own_stream(), threading.Event()
def churn():
    while True:
        free(allocate(1 << 20, stream))
        busy.set()
threading.Thread(target=churn, daemon=True).start()
busy.wait()
"""

    for process in [start_python(PRELUDE + source) for _ in range(3)]:
        finish(process)


def test_reserved_is_pytorchs_own_and_what_is_idle(pool):
    table.reset_peaks(0)
    with pool.allocate(40 * MiB):
        ptr = allocate(8 * MiB)
        figures = stats()
    free(ptr)

    assert figures.reserved.current.bytes == figures.reserved.peak.bytes == 8 * MiB + figures.idle < 12 * MiB
    assert stats().reserved.current.bytes == pool.stats().reserved >= 48 * MiB


def test_resetting_pytorchs_peaks_leaves_the_pools(pool):
    free(allocate(8 * MiB))
    table.empty_cache()
    table.reset_peaks(0)

    assert (stats().reserved.peak.bytes, pool.stats().peak_reserved) == (0, 8 * MiB)


def test_memory_outside_the_pool_is_reserved_and_counts_against_the_fraction(pool, set_fraction):
    set_fraction(32 * MiB)
    tensors, nothing = hooks.Amount(1, 30 * MiB, 30 * MiB), hooks.Amount(0, 0, 0)
    table.count_private(0, tensors, tensors, 30 * MiB)
    try:
        assert stats().reserved.current.bytes == stats().allocated.current.bytes == 30 * MiB
        with pytest.raises(hooks.OutOfMemory):
            allocate(8 * MiB)
    finally:
        table.count_private(0, nothing, nothing, 0)
    free(allocate(8 * MiB))


@in_worker  # A stream of PyTorch's lasts as long as its process.
def test_a_free_that_waits_for_another_stream_is_active_and_listed(pool):
    ptr, side = allocate(8 * MiB), hooks.own_stream()
    assert hooks.listed(table.list_blocks) == [(ptr, 8 * MiB, hooks.TENSOR)]
    with driver.Gate(side.handle):
        call(table.record_stream, ptr, side)
        free(ptr)
        table.poll_frees(0)

        assert (stats().allocated.current.bytes, stats().active.current.bytes) == (0, 8 * MiB)
        assert hooks.listed(table.list_blocks) == [(ptr, 8 * MiB, hooks.PENDING)]
        assert sum(size for _, size, _ in hooks.listed(table.list_pages)) == pool.stats().reserved
    table.empty_cache()

    assert (stats().active.current.bytes, hooks.listed(table.list_blocks)) == (0, [])


def test_the_listed_pages_hold_every_tensor_and_count_each_byte_once():
    """PyTorch's viewer fails on a tensor that is in no segment, and many of these lie in spans."""
    pool, draw, live, in_spans = cm.Arena(0), random.Random(0), {}, 0
    cm.set_device_pool(0, pool)
    home = allocate(100 * MiB)  # Its pages are large, so spans begin and end inside them.
    free(home)
    for _ in range(300):
        if (slot := draw.randrange(10)) in live:
            free(live.pop(slot))
        live[slot] = allocate(draw.randint(2 * MiB, 48 * MiB))
        in_spans += not home <= live[slot] < home + 1024 * MiB

        pages = hooks.listed(table.list_pages)
        assert sum(size for _, size, _ in pages) == pool.stats().reserved
        for ptr, size, _ in hooks.listed(table.list_blocks):
            assert sum(max(min(at + length, ptr + size) - max(at, ptr), 0) for at, length, _ in pages) == size
    for ptr in live.values():
        free(ptr)
    assert in_spans > 20


def test_settings_that_have_lost_their_meaning_warn_once(monkeypatch):
    monkeypatch.setattr(settings, "first_fraction", 1.0)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, per_process_memory_fraction:0.5")
    monkeypatch.setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1")

    with pytest.warns(RuntimeWarning) as caught:
        settings.read_environment()
        settings.read_environment()

    assert ["max_split_size_mb" in str(each.message) for each in caught] == [True, False]
    assert "REGISTER_ALLOCATOR_HOOK" in str(caught[1].message)
    assert settings.first_fraction == 0.5


def test_a_tuning_that_is_set_while_the_program_runs_warns_too():
    given = []
    extension = SimpleNamespace(_accelerator_setAllocatorSettings=given.append)
    settings.watch_tuning(extension)

    with pytest.warns(RuntimeWarning, match="roundup_power2_divisions") as caught:
        for text in ("pinned_num_register_threads:2", "roundup_power2_divisions : 4"):
            extension._accelerator_setAllocatorSettings(text)

    assert (len(given), len(caught)) == (2, 1)


def test_the_plain_hooks_end_the_announcement_of_a_failed_capture(pool):
    hooks.plain_begin_capture(0)
    with pytest.raises(cm.Error, match="captur"):
        pool.sleep(keep=False)

    plain.end_failed_capture()

    assert pool.sleep(keep=False) == 0
