import ctypes

import pytest

from tests.simdriver.calls import on_new_thread, outcome, output_of, unused
from tests.support import driver

pytestmark = pytest.mark.gpu


def test_each_thread_has_its_own_stack_of_contexts():
    def on_fresh_thread():
        seen = [driver.current_context()]
        with driver.context(0):
            seen.append(driver.current_context())
        return [*seen, driver.current_context(), outcome("cuCtxPopCurrent", unused())]

    with driver.context(0) as primary:
        assert on_new_thread(on_fresh_thread) == [0, primary, 0, "INVALID_CONTEXT"]
        assert driver.current_context() == primary


def test_setting_a_context_replaces_the_top_of_the_stack():
    def replace_then_pop():
        for _ in range(2):
            driver.call("cuCtxSetCurrent", driver.primary_context(0))
        return driver.get("cuCtxPopCurrent"), driver.current_context()

    assert on_new_thread(replace_then_pop) == (driver.primary_context(0), 0)


@pytest.mark.parametrize(
    "call",
    [
        ("cuStreamQuery", driver.LEGACY),
        ("cuStreamQuery", driver.PER_THREAD),
        ("cuStreamCreate", unused(), 1),
        ("cuEventCreate", unused(), 2),
        ("cuMemAlloc", unused(), 512),
        ("cuMemHostAlloc", unused(), 512, 0),
        ("cuMemGetInfo", unused(), unused()),
        ("cuCtxGetDevice", unused()),
    ],
    ids=lambda call: call[0],
)
def test_calls_that_need_a_context(call):
    assert on_new_thread(outcome, *call) == "INVALID_CONTEXT"


def test_a_created_stream_needs_no_context(make, stream):
    event, pool = make.event(), make.pool()

    def work():
        ptr = driver.get("cuMemAllocFromPoolAsync", 512, pool, stream)
        driver.call("cuMemsetD8Async", ptr, 7, 512, stream)
        data = driver.read(ptr, 512, stream)
        driver.call("cuMemFreeAsync", ptr, stream)
        driver.call("cuEventRecord", event, stream)
        driver.call("cuEventSynchronize", event)
        return data, driver.current_context()

    assert on_new_thread(work) == (b"\7" * 512, 0)


def test_a_created_context_owns_its_streams_and_events(make):
    event = make.event()
    created = driver.get("cuCtxCreate", 0, 0)
    try:
        assert driver.current_context() == created != driver.primary_context(0)
        stream = driver.get("cuStreamCreate", 1)
        owner = ctypes.c_uint64()
        driver.call("cuStreamGetCtx", stream, ctypes.byref(owner))
        assert owner.value == created
        assert outcome("cuEventRecord", event, stream) == "INVALID_HANDLE"
        assert outcome("cuStreamWaitEvent", stream, event, 0) == "SUCCESS"
    finally:
        driver.call("cuCtxDestroy", created)
    assert driver.current_context() == driver.primary_context(0)


def test_a_device_out_of_range_is_refused():
    assert outcome("cuDeviceGet", unused(), driver.device_count()) == "INVALID_DEVICE"
    assert outcome("cuDeviceGet", unused(), -1) == "INVALID_DEVICE"


def test_errors_have_names_and_descriptions():
    text = ctypes.c_char_p()
    driver.call("cuGetErrorString", 2, ctypes.byref(text))
    assert (driver.error_name(2), text.value) == ("CUDA_ERROR_OUT_OF_MEMORY", b"out of memory")
    assert outcome("cuGetErrorName", 12345, ctypes.byref(text)) == "INVALID_VALUE"
    assert text.value is None


def test_lookup_by_version_gives_the_variant_of_that_version():
    def find(name, version):
        function = ctypes.c_void_p()
        driver.call("cuGetProcAddress", name, ctypes.byref(function), version, 0, unused())
        return function.value

    assert find(b"cuNoSuchFunction", 12000) is None
    assert find(b"cuMemGetDefaultMemPool", 12000) is None
    assert find(b"cuStreamGetCaptureInfo", 11030) == find(b"cuStreamGetCaptureInfo", 12000) is not None
    if driver.version() >= 12030:
        assert find(b"cuStreamGetCaptureInfo", 12030) not in (None, find(b"cuStreamGetCaptureInfo", 11030))
    assert outcome("cuGetProcAddress", b"cuInit", unused(), 99000, 0, unused()) == "INVALID_VALUE"


def test_nothing_exists_until_it_is_asked_for():
    script = """
        print(driver.library().cuDeviceGetCount(unused()))
        print(driver.context_is_active(0), driver.current_context())
        driver.create_stream(0)
        print(driver.context_is_active(0), driver.current_context())
    """
    assert output_of(script) == ["3", "False", "0", "True", "0"]


def test_hiding_every_device_fails_initialization():
    script = 'print(outcome("cuInit", 0), driver.available())'
    assert output_of(script, variables={"CUDA_VISIBLE_DEVICES": ""}) == ["NO_DEVICE", "False"]
