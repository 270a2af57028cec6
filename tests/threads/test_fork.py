import os

import pytest

from tests.support.processes import run_python

IN_A_CHILD = """
        import os, signal, threading, traceback

        def in_a_child(function):
            if (pid := os.fork()) == 0:
                signal.alarm(20)
                try:
                    function()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        def keep_busy(function):
            def loop():
                while True:
                    function()
            threading.Thread(target=loop, daemon=True).start()
"""


@pytest.mark.gpu
def test_import_starts_nothing_so_a_child_can_choose_its_devices():
    run_python(
        IN_A_CHILD
        + """
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        def use_cuda():
            assert cm.device_count() == 1
            assert cm.Arena(0).allocate(8).ptr
        in_a_child(use_cuda)
        """,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )


@pytest.mark.gpu
def test_after_the_driver_has_started_a_child_frees_nothing_and_is_told_why():
    run_python(
        IN_A_CHILD
        + """
        stream = cm.Stream(0)
        pools = [cm.Arena(0), cm.MemPool(0)]
        held = [pool.allocate(64, stream) for pool in pools]
        for buffer in held:
            driver.fill(buffer.ptr, 64, 5, stream)
        keep_busy(lambda: [(pool.allocate(3 << 20, cm.Stream(0)), pool.trim_to(0)) for pool in pools])

        def child():
            for call in (*(lambda pool=pool: pool.allocate(8) for pool in pools), cm.Arena, cm.Stream):
                try:
                    call()
                except cm.Error as error:
                    assert "fork" in str(error)
                else:
                    raise AssertionError("no error")
            held.clear()
            pools.clear()
            assert cm.Arena(cm.HOST).allocate(8).ptr

        for _ in range(20):
            in_a_child(child)
        assert all(driver.read(buffer.ptr, 64, stream) == bytes([5]) * 64 for buffer in held)
        """
    )


def test_a_host_arena_goes_on_working_in_a_child():
    run_python(
        IN_A_CHILD
        + """
        import ctypes
        arena = cm.Arena(cm.HOST)
        held = arena.allocate(8)
        ctypes.memset(held.ptr, 5, 8)
        for _ in range(3):
            keep_busy(lambda: (arena.allocate(40 << 20), arena.trim_to(0)))

        def child():
            assert ctypes.string_at(held.ptr, 8) == bytes([5]) * 8
            held.close()
            ctypes.memset((buffer := arena.allocate(3 << 20)).ptr, 1, buffer.size)

        for _ in range(50):
            in_a_child(child)
        """
    )
