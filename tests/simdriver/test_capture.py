import ctypes
import time

import pytest

from tests.simdriver.calls import (
    HOST_FUNCTION,
    PAGE,
    eventually,
    on_new_thread,
    outcome,
    pool_properties,
    unused,
)
from tests.support import driver
from tests.support.driver import LEGACY

pytestmark = pytest.mark.gpu

NONE, ACTIVE, INVALIDATED = range(3)


def capture_status(stream):
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", stream, ctypes.byref(status))
    return status.value


def during(capture, action):
    """What the action returns inside the capture, and how the capture then ends."""
    result = None
    try:
        with capture:
            result = action()
    except driver.DriverError as error:
        if error.args[0] != "cuStreamEndCapture":
            raise
        return result, error.name.removeprefix("CUDA_ERROR_STREAM_CAPTURE_")
    return result, "SUCCESS"


def creating(make, name, arguments, destroy):
    """An action that makes an object, which is destroyed after the test."""
    result = ctypes.c_uint64()
    make.later(lambda: result.value and destroy(result.value))
    return lambda: outcome(name, ctypes.byref(result), *arguments)


def unsafe_action(name, make):
    other, pool = make.stream(), make.pool()

    def free(ptr):
        return outcome("cuMemFreeAsync", ptr, other)

    match name:
        case "cuMemAllocFromPoolAsync":
            return creating(make, name, (512, pool, other), free)
        case "cuMemAlloc":
            return creating(make, name, (512,), lambda ptr: driver.call("cuMemFree", ptr))
        case "cuMemHostAlloc":
            return creating(make, name, (512, 0), lambda ptr: driver.call("cuMemFreeHost", ptr))
        case "cuMemPoolCreate":
            return creating(
                make, name, (pool_properties(),), lambda new: driver.call("cuMemPoolDestroy", new)
            )
        case "cuMemFreeAsync":
            ptr, results = driver.get("cuMemAllocFromPoolAsync", 512, pool, other), []
            make.later(lambda: "SUCCESS" in results or free(ptr))
            return lambda: results.append(free(ptr)) or results[0]
        case "cuMemUnmap":
            arguments = (make.mapping(make.addresses(PAGE)), PAGE)
        case "cuEventQuery" | "cuEventSynchronize":
            arguments = (make.event(recorded_on=other),)
        case "cuStreamQuery" | "cuStreamSynchronize":
            arguments = (other,)
        case "cuMemPoolTrimTo":
            arguments = (pool, 0)
        case "cuMemPoolGetAttribute" | "cuMemPoolSetAttribute":
            arguments = (pool, driver.POOL_ATTRIBUTES["release_threshold"], unused())
    driver.synchronize(other)
    return lambda: outcome(name, *arguments)


UNSAFE = """cuMemAllocFromPoolAsync cuMemFreeAsync cuMemAlloc cuMemHostAlloc cuEventQuery
    cuEventSynchronize cuStreamQuery cuStreamSynchronize cuMemPoolCreate cuMemPoolTrimTo cuMemPoolGetAttribute
    cuMemPoolSetAttribute""".split()
REFUSED = ("STREAM_CAPTURE_UNSUPPORTED", "INVALIDATED")
HARMLESS = ("SUCCESS", "SUCCESS")


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_call_invalidates_a_global_capture(make, stream, name):
    assert during(make.capture(stream), unsafe_action(name, make)) == REFUSED


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_call_is_harmless_in_relaxed_mode(make, stream, name):
    action = driver.capture_mode("relaxed")(unsafe_action(name, make))
    assert during(make.capture(stream), action) == HARMLESS


def test_unmapping_is_harmless_in_any_mode(make, stream):
    assert during(make.capture(stream), unsafe_action("cuMemUnmap", make)) == HARMLESS


@pytest.mark.parametrize("thread_mode", driver.CAPTURE_MODES)
@pytest.mark.parametrize("capture_mode", driver.CAPTURE_MODES)
@pytest.mark.parametrize("same_thread", [True, False])
def test_modes_decide_whose_calls_are_unsafe(make, stream, same_thread, capture_mode, thread_mode):
    query = driver.capture_mode(thread_mode)(unsafe_action("cuEventQuery", make))
    modes = {capture_mode, thread_mode}
    conflict = "relaxed" not in modes if same_thread else modes == {"global"}
    result = during(
        make.capture(stream, capture_mode), query if same_thread else lambda: on_new_thread(query)
    )
    assert result == (REFUSED if conflict else HARMLESS)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("cuStreamGetId", [unused()], REFUSED),
        ("cuStreamQuery", [], REFUSED),
        ("cuStreamSynchronize", [], REFUSED),
        ("cuStreamGetCtx", [unused()], HARMLESS),
        ("cuStreamGetFlags", [unused()], REFUSED),
        ("cuStreamBeginCapture", [0], ("ILLEGAL_STATE", "SUCCESS")),
    ],
)
def test_asking_the_capturing_stream_even_in_relaxed_mode(make, stream, name, arguments, expected):
    assert during(make.capture(stream, "relaxed"), lambda: outcome(name, stream, *arguments)) == expected


@pytest.mark.parametrize("name", ["cuCtxSynchronize", "cuCtxRecordEvent"])
def test_waiting_for_the_context_invalidates_even_a_relaxed_capture(make, stream, name):
    if not hasattr(driver.library(), name):
        pytest.skip("needs a newer driver")
    arguments = (driver.primary_context(0), make.event()) if name == "cuCtxRecordEvent" else ()
    assert during(make.capture(stream, "relaxed"), lambda: outcome(name, *arguments)) == REFUSED


def test_growing_virtual_memory_and_using_other_streams_are_safe(make, stream):
    other, ptr = make.stream(), make.memory()
    with make.capture(stream):
        make.mapping(make.addresses(PAGE))
        driver.call("cuMemsetD8Async", ptr, 1, 16, other)
        make.event(recorded_on=other)
        assert stream_is_identified(other)
        assert (capture_status(stream), capture_status(other)) == (ACTIVE, NONE)
    assert driver.read(ptr, 16, other) == b"\1" * 16


def stream_is_identified(stream):
    return outcome("cuStreamGetId", stream, unused()) == "SUCCESS"


@pytest.mark.parametrize("name", ["cuEventRecord", "cuStreamGetId"])
@pytest.mark.parametrize("blocking", [True, False])
def test_the_legacy_stream_conflicts_with_a_blocking_capture(make, blocking, name):
    stream = make.stream(blocking=blocking)
    arguments = (make.event(), LEGACY) if name == "cuEventRecord" else (LEGACY, unused())

    def use_legacy():
        return (
            outcome("cuStreamIsCapturing", LEGACY, unused()),
            capture_status(stream),
            outcome(name, *arguments),
        )

    verdict = "STREAM_CAPTURE_IMPLICIT" if blocking else "SUCCESS"
    expected = ((verdict, ACTIVE, verdict), "INVALIDATED" if blocking else "SUCCESS")
    assert during(make.capture(stream, "relaxed"), use_legacy) == expected


def test_the_legacy_stream_cannot_be_captured(make):
    assert outcome("cuStreamBeginCapture", LEGACY, 0) == "STREAM_CAPTURE_UNSUPPORTED"


def test_an_invalidated_capture_refuses_work_until_it_is_ended(make, stream):
    ptr = make.memory()

    def break_then_fill():
        stream_is_identified(stream)
        return capture_status(stream), outcome("cuMemsetD8Async", ptr, 1, 16, stream)

    result = during(make.capture(stream), break_then_fill)
    assert result == ((INVALIDATED, "STREAM_CAPTURE_INVALIDATED"), "INVALIDATED")
    assert capture_status(stream) == NONE


def test_earlier_memory_cannot_be_freed_in_a_capture(make, stream):
    ptr = make.block(make.pool(), 512, stream)
    result = during(make.capture(stream), lambda: outcome("cuMemFreeAsync", ptr, stream))
    assert result == ("INVALID_VALUE", "SUCCESS")


def test_captured_work_runs_at_each_launch_and_not_before(make, stream):
    source, target = make.memory(), make.memory()
    with make.capture(stream) as capture:
        driver.copy(target, source, 16, stream)
    capture.destroy_graph()
    for byte in (1, 2):
        driver.fill(source, 16, byte, stream)
        assert driver.read(target, 1, stream)[0] == byte - 1
        capture.launch(stream)
        assert driver.read(target, 1, stream)[0] == byte


def test_the_graph_owns_what_is_allocated_in_a_capture(make, stream):
    pool, target = make.pool(), make.memory()
    with make.capture(stream) as capture:
        temporary = driver.get("cuMemAllocFromPoolAsync", 512, pool, stream)
        driver.fill(temporary, 16, 3, stream)
        driver.copy(target, temporary, 16, stream)
        driver.call("cuMemFreeAsync", temporary, stream)
    capture.launch(stream)
    capture.launch(stream)
    assert driver.read(target, 16, stream) == b"\3" * 16
    assert driver.pool_attribute(pool, "used_mem_high") == 0


def test_an_unfreed_graph_allocation_blocks_a_relaunch_and_outlives_the_graph(make, stream):
    with make.capture(stream) as capture:
        ptr = driver.get("cuMemAllocAsync", 512, stream)
        driver.fill(ptr, 16, 3, stream)
    capture.launch(stream)
    make.later(driver.call, "cuMemFreeAsync", ptr, stream)
    assert outcome("cuGraphLaunch", capture.executable, stream) == "INVALID_VALUE"
    capture.destroy()
    assert driver.read(ptr, 16, stream) == b"\3" * 16


def test_an_event_draws_another_stream_into_the_capture(make, stream):
    other, ptr = make.stream(), make.memory()
    with make.capture(stream) as capture:
        driver.fill(ptr, 3, 1, stream)
        driver.wait(other, stream)
        assert capture_info(other) == capture_info(stream)
        driver.fill(ptr, 2, 2, other)
        driver.wait(stream, other)
        driver.fill(ptr, 1, 3, stream)
    assert capture_status(other) == NONE
    capture.launch(other)
    assert driver.read(ptr, 3, other) == b"\3\2\1"


def capture_info(stream):
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint64()
    driver.call("cuStreamGetCaptureInfo", stream, *map(ctypes.byref, (status, number, graph)), None, None)
    assert status.value == ACTIVE
    return number.value, graph.value


def test_a_fork_must_be_joined(make, stream):
    other, ptr = make.stream(), make.memory()

    def fork():
        driver.wait(other, stream)
        driver.fill(ptr, 1, 1, other)

    assert during(make.capture(stream), fork) == (None, "UNJOINED")


@pytest.mark.parametrize("passed", [True, False])
def test_a_capture_cannot_wait_for_outside_work(make, stream, passed):
    other = make.stream()
    with make.gate(other) as gate:
        event = make.event(recorded_on=other)
        if passed:
            gate.open()
            driver.synchronize(other)
        result = during(make.capture(stream), lambda: outcome("cuStreamWaitEvent", stream, event, 0))
    assert result == ("STREAM_CAPTURE_ISOLATION", "INVALIDATED")


def test_a_captured_event_cannot_be_queried(make, stream):
    result = during(make.capture(stream, "relaxed"), lambda: outcome("cuEventQuery", make.event(stream)))
    assert result == ("CAPTURED_EVENT", "INVALIDATED")


def test_a_captured_event_is_useless_after_its_capture(make, stream):
    with make.capture(stream):
        event = make.event(recorded_on=stream)
    assert outcome("cuEventQuery", event) == "INVALID_VALUE"


def test_host_functions_are_captured_and_stream_callbacks_are_not(make, stream):
    runs = []
    function = HOST_FUNCTION(runs.append)
    with make.capture(stream) as capture:
        driver.call("cuLaunchHostFunc", stream, function, 7)
    capture.launch(stream)
    capture.launch(stream)
    driver.synchronize(stream)
    assert runs == [7, 7]
    assert (
        during(make.capture(stream), lambda: outcome("cuStreamAddCallback", stream, function, 0, 0))
        == REFUSED
    )


released = []
on_release = HOST_FUNCTION(released.append)  # For good: the driver may call it after a test has failed.


@pytest.mark.parametrize("last", ["graph", "executable", "launch"])
def test_a_user_object_lasts_as_long_as_graph_executable_and_launch(make, stream, last):
    ptr = make.memory()
    released.clear()
    with make.capture(stream) as capture:
        driver.fill(ptr, 16, 1, stream)
        user_object = driver.get("cuUserObjectCreate", 42, on_release, 1, 1)
        driver.call("cuGraphRetainUserObject", capture_info(stream)[1], user_object, 1, 1)
    driver.call("cuGraphUpload", capture.executable, stream)
    gate = make.gate(stream)
    capture.launch(stream)
    holders = {
        "graph": capture.destroy_graph,
        "executable": capture.destroy_executable,
        "launch": lambda: (gate.open(), driver.synchronize(stream)),
    }
    let_go_of_last = holders.pop(last)
    for let_go in holders.values():
        let_go()
    time.sleep(0.02)
    assert released == []
    let_go_of_last()
    assert eventually(lambda: released == [42])


@pytest.mark.simulated
def test_unordered_nodes_run_against_the_order_of_capture(make, stream):
    other, ptr = make.stream(), make.memory()
    with make.capture(stream) as capture:
        driver.wait(other, stream)
        driver.fill(ptr, 1, 1, stream)
        driver.fill(ptr, 1, 2, other)
        driver.wait(stream, other)
    capture.launch(stream)
    assert driver.read(ptr, 1, stream) == b"\1"
