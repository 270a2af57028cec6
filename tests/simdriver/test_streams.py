import ctypes
import threading

import pytest

from tests.simdriver.calls import (
    HOST_FUNCTION,
    eventually,
    on_new_thread,
    outcome,
    output_of,
    stays_busy,
    stream_id,
)
from tests.support import driver
from tests.support.driver import LEGACY, PER_THREAD

pytestmark = pytest.mark.gpu


def test_a_gate_holds_its_stream_and_no_other(make, stream):
    ptr, other = make.memory(), make.stream()
    with make.gate(stream):
        driver.fill(ptr, 16, 1, stream)
        assert stays_busy(stream)
        assert driver.read(ptr, 16, other) == bytes(16)
    assert driver.read(ptr, 16, stream) == b"\1" * 16


def test_work_goes_on_with_no_further_call(make, stream):
    pinned, ptr = make.pinned(), make.memory(byte=5)
    event = make.event()
    with make.gate(stream):
        driver.copy(pinned.ptr, ptr, 16, stream)
        driver.call("cuEventRecord", event, stream)
    assert eventually(lambda: pinned.view[15] == 5)


def test_waiting_orders_one_stream_after_another(make, stream):
    ptr, other = make.memory(), make.stream()
    with make.gate(stream):
        driver.fill(ptr, 16, 1, stream)
        driver.wait(other, stream)
        driver.fill(ptr, 8, 2, other)
        assert stays_busy(other)
    assert driver.read(ptr, 16, other) == b"\2" * 8 + b"\1" * 8


@pytest.mark.parametrize("kind", ["blocking", "per-thread", "non-blocking"])
@pytest.mark.parametrize("legacy_first", [True, False])
def test_the_legacy_stream_is_ordered_with_all_but_non_blocking_streams(make, kind, legacy_first):
    other = PER_THREAD if kind == "per-thread" else make.stream(blocking=kind == "blocking")
    first, second = (LEGACY, other) if legacy_first else (other, LEGACY)
    ptr = make.memory()
    with make.gate(first):
        driver.fill(ptr, 16, 1, second)
        event = make.event(recorded_on=second)
        passed = eventually(lambda: outcome("cuEventQuery", event) == "SUCCESS", 0.05)
        assert passed == (kind == "non-blocking")


def test_the_legacy_stream_is_busy_while_a_blocking_stream_is(make):
    with make.gate(make.stream(blocking=True)):
        assert not driver.is_idle(LEGACY)


def test_an_event_on_the_legacy_stream_covers_another_threads_default_stream(make):
    with on_new_thread(make.gate, PER_THREAD):
        assert driver.is_idle(PER_THREAD)
        event = make.event(recorded_on=LEGACY)
        assert outcome("cuEventQuery", event) == "NOT_READY"
    assert outcome("cuEventSynchronize", event) == "SUCCESS"


def test_default_streams_have_ids(make):
    def ids():
        with driver.context(0):
            return stream_id(0), stream_id(LEGACY), stream_id(PER_THREAD)

    null, legacy, own = ids()
    assert null == legacy != own
    assert ids() == (null, legacy, own)
    *shared, theirs = on_new_thread(ids)
    assert shared == [null, legacy]
    assert theirs != own


def destroy_a_busy_stream_and_make_another(make):
    ptr, first = make.memory(), driver.create_stream()
    first_id = stream_id(first)
    with make.gate(first) as gate:
        driver.fill(ptr, 16, 1, first)
        event = make.event(recorded_on=first)
        driver.destroy_stream(first)
        assert not gate.is_open
        second = make.stream()
        assert second == first
        assert stream_id(second) != first_id
        assert outcome("cuEventQuery", event) == "NOT_READY"
    driver.call("cuEventSynchronize", event)
    assert driver.read(ptr, 16, second) == b"\1" * 16


def test_a_busy_stream_is_destroyed_at_once_and_its_handle_reused():
    """A handle is an address from malloc, which only a fresh process is sure to give again at once."""
    output_of(
        """
        import contextlib
        from tests.simdriver.conftest import Maker
        from tests.simdriver.test_streams import destroy_a_busy_stream_and_make_another

        with driver.context(0), contextlib.ExitStack() as cleanup:
            destroy_a_busy_stream_and_make_another(Maker(cleanup))
        """
    )


def test_many_short_lived_streams_all_do_their_work(make):
    ptr = make.memory(1000)
    for index in range(1000):
        stream = driver.get("cuStreamCreate", 1)
        driver.call("cuMemsetD8Async", ptr + index, 1, 1, stream)
        driver.destroy_stream(stream)
    driver.call("cuCtxSynchronize")
    assert driver.read(ptr, 1000, LEGACY) == b"\1" * 1000


def test_flags_are_kept(make):
    flags = ctypes.c_uint(9)
    for blocking in (True, False):
        driver.call("cuStreamGetFlags", make.stream(blocking=blocking), ctypes.byref(flags))
        assert flags.value == (not blocking)


def test_an_event_has_passed_if_never_recorded_or_recorded_on_an_idle_stream(make, stream):
    event = make.event()
    assert outcome("cuEventQuery", event) == "SUCCESS"
    for _ in range(100):
        driver.call("cuEventRecord", event, stream)
        assert outcome("cuEventQuery", event) == "SUCCESS"


def test_synchronizing_a_stream_passes_its_events(make, stream):
    with make.gate(stream):
        event = make.event(recorded_on=stream)
        assert outcome("cuEventQuery", event) == "NOT_READY"
    driver.synchronize(stream)
    assert outcome("cuEventQuery", event) == "SUCCESS"


def test_a_wait_is_for_the_event_as_it_was_recorded_then(make, stream):
    waiter, idle = make.stream(), make.stream()
    ptr = make.memory()
    with make.gate(stream):
        event = make.event(recorded_on=stream)
        driver.call("cuStreamWaitEvent", waiter, event, 0)
        driver.fill(ptr, 16, 1, waiter)
        driver.call("cuEventRecord", event, idle)
        assert eventually(lambda: outcome("cuEventQuery", event) == "SUCCESS", 0.5)
        assert stays_busy(waiter)


def test_a_context_event_covers_destroyed_streams(make):
    if driver.version() < 12050:
        pytest.skip("needs a 12.5 driver")
    stream, event = driver.create_stream(), make.event()
    with make.gate(stream):
        driver.destroy_stream(stream)
        driver.call("cuCtxRecordEvent", driver.primary_context(0), event)
        assert outcome("cuEventQuery", event) == "NOT_READY"
    assert outcome("cuEventSynchronize", event) == "SUCCESS"


def test_a_host_function_runs_on_another_thread_and_holds_its_stream(make, stream):
    entered, leave, threads = threading.Event(), threading.Event(), []

    @HOST_FUNCTION
    def function(_):
        threads.append(threading.get_ident())
        entered.set()
        leave.wait(2)

    driver.call("cuLaunchHostFunc", stream, function, None)
    event = make.event(recorded_on=stream)
    seen = entered.wait(2), outcome("cuEventQuery", event)
    leave.set()
    driver.synchronize(stream)
    assert seen == (True, "NOT_READY")
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


def test_a_stream_callback_is_told_its_stream_and_status(stream):
    seen = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        lambda *a: seen.append(a)
    )
    driver.call("cuStreamAddCallback", stream, callback, 42, 0)
    driver.synchronize(stream)
    assert seen == [(stream, 0, 42)]


def test_a_delay_keeps_the_stream_busy(stream):
    driver.delay(stream, 0.2)
    assert not driver.is_idle(stream)


def test_stream_ids_count_up(make):
    ids = []
    for _ in range(20):
        handle = driver.create_stream()
        ids.append(ctypes.c_uint64())
        driver.call("cuStreamGetId", handle, ctypes.byref(ids[-1]))
        driver.destroy_stream(handle) if len(ids) % 2 else make.later(
            lambda handle=handle: driver.destroy_stream(handle)
        )
    values = [stream_id.value for stream_id in ids]
    assert values == sorted(set(values))
