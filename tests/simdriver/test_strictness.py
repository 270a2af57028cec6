"""What the real driver leaves undefined ends the process, and exit is orderly."""

import re
import signal

import pytest

from tests.simdriver.calls import output_of, run

pytestmark = pytest.mark.simulated

SETUP = """
driver.call("cuCtxSetCurrent", driver.primary_context(0))
stream, other = driver.create_stream(), driver.create_stream()
pool = driver.get("cuMemPoolCreate", pool_properties(handle_types=FILE_DESCRIPTOR))
block = driver.get("cuMemAllocFromPoolAsync", 512, pool, stream)
page = driver.get("cuMemAddressReserve", PAGE, 0, 0, 0)
driver.call("cuMemMap", page, PAGE, 0, driver.get("cuMemCreate", PAGE, page_properties(), 0), 0)
driver.call("cuMemSetAccess", page, PAGE, grant(), 1)
"""

MISTAKES = {
    "stream .* was destroyed": "driver.destroy_stream(stream); driver.is_idle(stream)",
    "event .* was destroyed": """
event = driver.get("cuEventCreate", 2)
driver.call("cuEventDestroy", event)
driver.call("cuEventQuery", event)""",
    "pool .* was destroyed": 'driver.call("cuMemPoolDestroy", pool); driver.call("cuMemPoolTrimTo", pool, 0)',
    "freed into a destroyed pool": """
driver.call("cuMemPoolDestroy", pool)
driver.call("cuMemFreeAsync", block, stream)""",
    "unmapped while queued work": """
driver.Gate(stream)
driver.fill(page, 1, 1, stream)
driver.call("cuMemUnmap", page, PAGE)""",
    "freed while queued work": """
driver.Gate(stream)
driver.fill(block, 1, 1, stream)
driver.call("cuMemFreeAsync", block, other)""",
    "which is unmapped": 'driver.call("cuMemUnmap", page, PAGE); driver.fill(page, 1, 1, stream)',
    "unmapped or freed": 'driver.call("cuMemFreeAsync", block, stream); driver.read(block, 1, stream)',
    "without having waited for its allocation": """
driver.Gate(stream)
driver.read(driver.get("cuMemAllocAsync", 512, stream), 1, other)""",
    "graph was launched after": """
with driver.Capture(stream) as capture:
    driver.fill(page, 1, 1, stream)
driver.call("cuMemSetAccess", page, PAGE, grant(flags=NO_ACCESS), 1)
capture.launch()""",
    "called from a callback": """
function = HOST_FUNCTION(lambda _: driver.current_context())
driver.call("cuLaunchHostFunc", stream, function, None)
driver.synchronize(stream)""",
    "exporter freed": """
ticket = ctypes.create_string_buffer(64)
descriptor = driver.get("cuMemPoolExportToShareableHandle", pool, FILE_DESCRIPTOR, 0)
driver.call("cuMemPoolExportPointer", ticket, block)
imported = driver.get("cuMemPoolImportFromShareableHandle", descriptor, FILE_DESCRIPTOR, 0)
alias = driver.get("cuMemPoolImportPointer", imported, ticket)
driver.call("cuMemFreeAsync", block, stream)
driver.call("cuMemFreeAsync", alias, stream)""",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_aborts_with_a_message(message):
    result = run(SETUP + MISTAKES[message])
    assert re.search(f"simulated driver: .*{message}", result.stderr)
    assert result.returncode == -signal.SIGABRT


def test_the_setup_alone_is_no_mistake():
    assert output_of(SETUP + "print(driver.read(page, 1, stream).hex())") == ["00"]


@pytest.mark.parametrize(("started", "status"), [(False, 0), (True, -signal.SIGABRT)])
def test_a_forked_child_can_use_the_driver_only_if_its_parent_had_not(started, status):
    result = run(f"""
        driver.call("cuInit", 0) if {started} else driver.library()
        if os.fork() == 0:
            os._exit(driver.library().cuInit(0))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert int(result.stdout) == status
    assert ("forked after cuInit" in result.stderr) == started


def test_calls_from_exit_handlers_find_the_driver_gone():
    # exit() is called from Python, so that the interpreter can still run the handler.
    script = """
        stream = driver.create_stream()
        handler = HOST_FUNCTION(lambda _: print(outcome("cuStreamQuery", stream), flush=True))
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(handler, None, None)
        libc.exit(0)
    """
    assert output_of(script) == ["DEINITIALIZED"]


def test_exit_is_clean_with_busy_and_waiting_threads():
    script = """
        def work():
            stream = driver.create_stream()
            started.wait()
            while True:
                ptr = driver.get("cuMemAllocAsync", MIB, stream)
                driver.fill(ptr, MIB, 1, stream)
                driver.delay(stream, 0.001)
                driver.call("cuMemFreeAsync", ptr, stream)
                driver.synchronize(stream)

        held, started = driver.create_stream(), threading.Barrier(4)
        driver.Gate(held)
        threading.Thread(target=driver.synchronize, args=[held], daemon=True).start()
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        started.wait()
        time.sleep(0.02)
    """
    for _ in range(3):
        assert output_of(script) == []
