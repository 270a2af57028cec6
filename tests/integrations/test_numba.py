"""Numba's plug-in, and the frees that name no stream."""

import os

import numpy as np
import pytest

import cymempool as cm
from cymempool._core.buffer import try_allocate
from cymempool.integrations._pools import prepare_settings
from tests.integrations.libraries import NUMBA, each
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, foreign_stream
from tests.support.processes import run_python


def free_under_a_slow_write(library, size, stream):
    array = library.array(size)
    gate = driver.Gate(stream)
    driver.fill(library.address(array), MiB, 1, stream)
    return gate, library.address(array)


@each(NUMBA)
@pytest.mark.parametrize("blocking", [False, True])
def test_a_block_is_not_reused_while_a_stream_that_nobody_named_is_busy(library, blocking):
    with foreign_stream(blocking) as stream:
        gate, address = free_under_a_slow_write(library, MiB, stream)
        cm.get_device_pool(0).trim_to(0)

        assert library.address(library.array(MiB)) != address
        assert driver.is_mapped(address)
        assert not gate.is_open


@each(NUMBA)
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("size", [12 * MiB, 96 * MiB])
def test_a_request_that_needs_a_held_block_waits_even_for_a_destroyed_stream(library, blocking, size):
    pool = cm.Arena(0, limit=size * 4 // 3)
    cm.set_device_pool(0, pool)
    with foreign_stream(blocking) as stream:
        gate, _ = free_under_a_slow_write(library, size, stream)
    gate.open_after(0.1)

    with pool.allocate(size, cm.Stream(0)):
        assert gate.is_open


@each(NUMBA)
@pytest.mark.parametrize("mode", driver.CAPTURE_MODES)
def test_the_wait_also_holds_during_a_capture_which_survives(library, mode):
    cm.set_device_pool(0, cm.Arena(0, limit="16MiB"))
    with foreign_stream() as busy, foreign_stream() as captured:
        gate, _ = free_under_a_slow_write(library, 12 * MiB, busy)
        gate.open_after(0.1)
        with driver.Capture(captured, mode) as capture:
            array = library.array(12 * MiB)
            assert gate.is_open
            driver.fill(library.address(array), MiB, 9, captured)
        capture.launch()

        assert set(driver.read(library.address(array), MiB, captured)) == {9}
        capture.destroy()


def time_out_behind(library, stream):
    """Return the gate. It opens by itself in the end, so that a wrong wait fails rather than hangs."""
    pool = cm.Arena(0, limit="16MiB")
    pool.wait_timeout = 0.05
    cm.set_device_pool(0, pool)
    gate = free_under_a_slow_write(library, 12 * MiB, stream)[0].open_after(5)
    with pytest.raises(library.error):
        library.array(12 * MiB)
    return gate


@each(NUMBA)
@pytest.mark.parametrize("blocking", [False, True])
def test_the_wait_has_the_pools_deadline(library, blocking):
    with foreign_stream(blocking) as stream, time_out_behind(library, stream) as gate:
        assert not gate.is_open


@each(NUMBA)
def test_timing_out_behind_numbas_own_stream_leaves_the_driver_usable(library):
    before = control.calls("cuMemFree") if control.active() else 0
    with foreign_stream(blocking=True) as stream:
        gate = time_out_behind(library, stream)

    assert not gate.is_open  # On a GPU, destroying the stream waits for a cuMemFree that is in progress.
    assert not control.active() or control.calls("cuMemFree") == before


@each(NUMBA)
@pytest.mark.simulated
def test_retries_succeed_though_the_default_stream_is_always_more_than_a_deadline_behind(library):
    default = cm.Stream.default(0)
    first, second = time_out_behind(library, default), driver.Gate(default)
    first.open()
    cm.get_device_pool(0).wait_timeout = 0.5
    with pytest.raises(library.error):
        library.array(12 * MiB)

    with driver.Gate(default):
        second.open()
        assert library.array(12 * MiB).nbytes == 12 * MiB


@each(NUMBA)
@pytest.mark.simulated
def test_another_allocator_gets_what_is_held_when_the_device_is_full(library):
    plain = cm.create_allocator("cuda", 0)
    array = library.array(48 * MiB)
    with plain.allocate(driver.free_memory() - 8 * MiB, cm.SYNC):
        del array

        assert try_allocate(plain, 32 * MiB, cm.SYNC) is None  # It may not wait for the device.
        assert plain.allocate(32 * MiB, cm.SYNC).size == 32 * MiB


@each(NUMBA)
@pytest.mark.parametrize(("size", "count", "most"), [(16 * MiB, 50, 128 * MiB), (32 << 10, 2000, 32 * MiB)])
def test_a_loop_reuses_its_memory_long_before_the_device_is_full(library, size, count, most):
    for _ in range(count):
        library.array(size)

    assert cm.get_device_pool(0).stats().peak_reserved <= most


@each(NUMBA)
@pytest.mark.simulated
def test_neither_a_free_nor_anything_under_defer_cleanup_waits_for_the_device(library):
    arrays = [library.array(64 * MiB) for _ in range(2)]
    before = control.calls("cuMemFree")

    arrays.clear()
    with library.cuda.defer_cleanup():
        library.array(256 * MiB)
    assert control.calls("cuMemFree") == before
    library.array(512 * MiB)
    assert control.calls("cuMemFree") == before + 1


@each(NUMBA)
def test_a_slice_keeps_its_array_and_the_data_comes_back(library):
    part = library.cuda.to_device(np.arange(1000))[10:20]

    assert cm.get_device_pool(0).stats().used == 8000
    assert part.copy_to_host().tolist() == list(range(10, 20))


@each(NUMBA)
def test_the_memory_that_is_free_is_what_the_limit_leaves(library):
    cm.set_device_pool(0, cm.Arena(0, limit="16MiB"))
    array = library.array(4 * MiB)

    assert library.cuda.current_context().get_memory_info().free == 16 * MiB - array.nbytes


@each(NUMBA)
@pytest.mark.parametrize("name", ["cuda-arena", "cuda-pool"])
def test_an_ipc_handle_is_refused_with_the_ways_that_work(library, name):
    prepare_settings(name, None)()

    with pytest.raises(cm.UnsupportedError, match=r"install\('cuda-slabs'\).*shareable=True"):
        library.array(MiB).get_ipc_handle()


@each(NUMBA)
def test_slabs_have_ipc_handles(library):
    prepare_settings("cuda-slabs", None)()
    first, second = library.array(1024), library.array(1024)

    offsets = [array.get_ipc_handle()._ipc_handle.offset for array in (first, second)]

    assert offsets[1] - offsets[0] == library.address(second) - library.address(first)


@pytest.mark.multi_gpu
def test_peer_access_that_numba_enables_is_granted_on_the_pool():
    pytest.importorskip("numba_cuda")
    run_python("""
        cm.install(libraries=["numba"])
        from numba import cuda
        with cuda.gpus[1]:
            array, far = cuda.device_array(8), cuda.current_context()
        assert not cm.get_device_pool(1).is_accessible_from(0)
        cuda.current_context(0).enable_peer_access(far.handle)
        assert cm.get_device_pool(1).is_accessible_from(0)
    """)


@pytest.mark.gpu
def test_the_environment_variable_alone_does_it_and_close_leaves_the_pool_usable():
    pytest.importorskip("numba_cuda")
    source = """
        import numpy as np
        from numba import cuda
        cuda.to_device(np.arange(1000))
        pool = cm.get_device_pool(0)
        assert pool.stats().peak_used == 8000
        cuda.close()
        assert pool.stats().reserved == 0
        assert cuda.to_device(np.arange(1000)).copy_to_host()[-1] == 999
    """
    run_python(source, env=os.environ | {"NUMBA_CUDA_MEMORY_MANAGER": "cymempool.integrations.numba"})


@pytest.mark.gpu
def test_a_context_that_was_already_open_is_taken_over_and_its_arrays_stay():
    pytest.importorskip("numba_cuda")
    run_python("""
        import numpy as np, pytest
        from numba import cuda
        early, dropped = cuda.to_device(np.arange(1000)), cuda.device_array(1000)
        pending = cuda.current_context().memory_manager.deallocations
        cm.install(limit="8MiB", libraries=["numba"])
        late = cuda.device_array(500)
        del dropped
        assert (cm.get_device_pool(0).stats().used, early.copy_to_host()[-1], len(pending)) == (4000, 999, 1)
        pytest.raises(MemoryError, cm.get_device_pool(0).allocate, 8 << 20)
        assert len(pending) == 0
    """)
