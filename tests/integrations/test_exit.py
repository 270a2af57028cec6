"""A process exits quietly with a library's live buffers, while daemon threads make and drop more."""

import importlib.util
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import run_python, without_bridge

pytestmark = pytest.mark.gpu

EXIT = """
import sys, threading, time

def churn():
    driver.call("cuCtxSetCurrent", driver.primary_context())
    while True:
        make(2 << 20)
        busy.set()

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)  # The threads ask for the GIL meanwhile, and Python ends them.

driver.call("cuCtxSetCurrent", driver.primary_context())
kept, busy = make(1 << 20), threading.Event()
sys.modules["slow"] = Slow()
sys.setswitchinterval(1e-5)
for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
assert busy.wait(30)
time.sleep(0.02)
print("leaving")
"""
RMM = """
    import warnings, rmm
    warnings.filterwarnings("ignore", "cymempool cannot build its bridge")
    cm.install(libraries=["rmm"])
    resource = rmm.mr.get_per_device_resource(0)

    def make(size):
        resource.deallocate(resource.allocate(size), size)
"""
LIBRARIES = {  # the module that each needs, and a program that defines `make`
    "rmm": ("rmm", RMM),
    "rmm's callbacks": ("rmm", f"\n    import sys; sys.prefix = 'nowhere'{RMM}"),
    "rmm's handler": (
        "rmm",
        RMM
        + """
    import contextlib, time
    if not isinstance(resource, rmm.mr.CallbackMemoryResource):
        cm.set_device_pool(0, cm.Arena(0, limit=2 << 20, on_out_of_memory=lambda size: time.sleep(0.001)))
        resource.allocate(2 << 20)

        def make(size):
            with contextlib.suppress(MemoryError):
                resource.allocate(size)
    """,
    ),
    "cuda.core": (
        "cuda.core",
        """
        from cuda.core import Device
        cm.install(libraries=["cuda.core"])
        (device := Device(0)).set_current()
        make = lambda size: device.allocate(size, stream=device.default_stream)
        """,
    ),
    "numba": (
        "numba_cuda",
        """
        from numba import cuda
        cm.install(libraries=["numba"])
        make = lambda size: cuda.device_array(size, "u1")
        """,
    ),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_exit_is_quiet(name, tmp_path):
    module, source = LIBRARIES[name]
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    environment = without_bridge(tmp_path) if name == "rmm's callbacks" else None
    program = textwrap.dedent(source) + EXIT

    with ThreadPoolExecutor(3) as launchers:
        runs = [launchers.submit(run_python, program, env=environment) for _ in range(3)]

    assert [run.result() for run in runs] == ["leaving\n"] * 3


IN_A_DESTRUCTOR = """
#include <unistd.h>
extern "C" void wait_without_the_gil(void *(*drop_gil)(), void (*retake_gil)(void *)) noexcept {
    void *dropped = drop_gil();
    usleep(1000);
    retake_gil(dropped);
}
"""


def test_a_thread_that_takes_the_gil_back_inside_pytorchs_bridge_does_not_abort_the_exit(tmp_path):
    library = tmp_path / "destructor.so"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=IN_A_DESTRUCTOR, text=True, check=True)
    source = f"""
        import ctypes
        from cymempool.integrations._torch.hooks import table_address
        from tests.integrations.torch_hooks import Table
        table, wait = Table.from_address(table_address()), ctypes.PyDLL({str(library)!r}).wait_without_the_gil
        make = lambda size: wait(table.drop_gil, table.retake_gil)
    """

    assert run_python(textwrap.dedent(source) + EXIT) == "leaving\n"
