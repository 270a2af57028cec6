from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.gpu


@pytest.mark.timeout(300)  # a real driver makes and destroys contexts one at a time, about a second each
def test_fifty_processes_exit_quietly_with_live_buffers_and_a_busy_daemon_thread():
    source = """
        import threading
        pools = [cm.Arena(0), cm.MemPool(0), cm.Arena(upstream=cm.MemPool(0)), cm.Arena(cm.HOST)]
        held = [pool.allocate(1 << 20, cm.Stream(0)) for pool in pools]
        busy = threading.Event()

        def churn():
            while True:
                for pool in pools:
                    pool.allocate(3 << 20, cm.Stream(0)).record_stream(held[0].stream)
                    pool.trim_to(0)
                busy.set()

        threading.Thread(target=churn, daemon=True).start()
        busy.wait()
        print("leaving")
    """
    with ThreadPoolExecutor(8) as launchers:
        assert list(launchers.map(run_python, [source] * 50)) == ["leaving\n"] * 50


def test_exit_handlers_can_allocate_even_if_registered_before_the_driver_started():
    output = run_python(
        """
        import atexit
        atexit.register(lambda: print(arena.allocate(8 << 20).size))
        arena = cm.Arena(0)
        """
    )
    assert output == f"{8 << 20}\n"


@pytest.mark.simulated
def test_no_driver_call_is_made_once_exit_has_begun():
    output = run_python(
        """
        import ctypes, os

        class Last:
            def __del__(self, write=os.write, error_type=cm.Error):
                before = self.calls(None)
                try:
                    self.held[0].allocator.allocate(8 << 20)
                except error_type as error:
                    write(1, f"{error}\\n".encode())
                self.held.clear()
                write(1, f"{self.calls(None) - before} calls".encode())

        last = Last()
        last.calls = driver.library().simCalls
        last.held = [make(0).allocate(8, cm.Stream(0)) for make in (cm.Arena, cm.MemPool)]
        """
    )
    assert output == "CUDA cannot be used once the interpreter has begun to exit\n0 calls"
