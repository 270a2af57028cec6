import ctypes

import pytest

from tests.simdriver.calls import (
    CHUNK,
    PAGE,
    on_new_thread,
    outcome,
    output_of,
    page_properties,
    pool_properties,
    unused,
)
from tests.support import driver

pytestmark = pytest.mark.simulated


@pytest.fixture
def direct(make):
    """The driver as the library calls it: in sight of the controls."""
    return driver.library()


def test_calls_are_counted_by_plain_name_except_the_helpers(controls, direct, stream):
    before = controls.calls(), controls.calls("cuMemGetInfo")
    driver.free_memory()
    direct.cuMemGetInfo_v2(unused(), unused())
    direct.cuCtxGetCurrent(unused())
    assert (controls.calls(), controls.calls("cuMemGetInfo")) == (before[0] + 2, before[1] + 1)


@pytest.mark.parametrize("name", ["cuMemGetInfo_v2", "cuMisspelt"])
def test_a_name_that_no_call_has_is_refused(controls, name):
    with pytest.raises(ValueError, match=name):
        controls.fail(name, 2)


def test_a_fault_strikes_the_chosen_calls(controls, direct):
    fault = controls.fail("cuMemGetInfo", "OUT_OF_MEMORY", after=1, times=2)
    assert driver.free_memory() > 0
    assert direct.cuCtxGetCurrent(unused()) == 0
    assert not fault.fired
    assert [direct.cuMemGetInfo_v2(unused(), unused()) for _ in range(4)] == [0, 2, 2, 0]
    assert fault.function == "cuMemGetInfo"


def test_a_fault_can_strike_whichever_call_comes(controls, direct):
    with controls.fail(None, 999, after=1, times=None, spare=["cuCtxGetCurrent"]) as fault:
        functions = (direct.cuDeviceGetCount, direct.cuCtxGetCurrent, direct.cuCtxGetDevice)
        assert [function(unused()) for function in functions] == [0, 0, 999]
    assert direct.cuCtxGetDevice(unused()) == 0
    assert fault.function == "cuCtxGetDevice"


def test_cleared_faults_do_not_strike(controls, direct):
    fault = controls.fail(None, 999)
    controls.clear_faults()
    assert direct.cuCtxGetDevice(unused()) == 0
    assert not fault.fired


def test_a_hook_runs_once_before_the_call_and_outside_the_lock(controls, direct, make, stream):
    gate = make.gate(stream)
    runs = []

    def finish_the_work():
        gate.open()
        runs.append(on_new_thread(driver.synchronize, stream))

    controls.before("cuStreamQuery", finish_the_work)
    assert not driver.is_idle(stream)
    assert [direct.cuStreamQuery(ctypes.c_void_p(stream)) for _ in range(2)] == [0, 0]
    assert len(runs) == 1


def test_live_objects_are_counted(controls, make):
    before = controls.live()
    stream = make.stream()
    make.event()
    make.block(make.pool(), 512, stream)
    make.mapping(make.addresses(PAGE))
    make.pinned()
    with make.capture(stream):
        pass
    ones = """streams events pools pool_allocations address_ranges memory_handles mappings graphs
        graph_executables"""
    grown = {name: count - before[name] for name, count in controls.live().items() if count != before[name]}
    assert grown == dict.fromkeys(ones.split(), 1) | {"device_bytes": CHUNK + PAGE}


@pytest.mark.parametrize(
    ("attribute", "call"),
    [
        ("virtual_memory", ("cuMemCreate", unused(), PAGE, page_properties(), 0)),
        ("rdma_pages", ("cuMemCreate", unused(), PAGE, page_properties(rdma=1), 0)),
        ("memory_pools", ("cuMemPoolCreate", unused(), pool_properties())),
        ("memory_pools", ("cuMemAllocAsync", unused(), 512, driver.LEGACY)),
        ("managed_memory", ("cuMemAllocManaged", unused(), 512, 1)),
    ],
)
def test_what_an_attribute_denies_is_refused(controls, make, attribute, call):
    number = controls.ATTRIBUTES[attribute]
    controls.set_attribute(0, attribute, 0)
    assert driver.get("cuDeviceGetAttribute", number, 0) == 0
    assert outcome(*call) == "NOT_SUPPORTED"
    controls.clear_attributes()
    assert driver.get("cuDeviceGetAttribute", number, 0) == 1


def test_a_device_error_sticks_to_its_context():
    script = """
        stream, other, far = driver.create_stream(), driver.create_stream(), driver.create_stream(1)
        function = HOST_FUNCTION(lambda _: print("function"))
        callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 3)(lambda _, code, __: print(code))
        with driver.Gate(stream):
            control.fail_stream(stream)
            driver.call("cuLaunchHostFunc", stream, function, None)
            driver.call("cuStreamAddCallback", stream, callback, None, 0)
            print(outcome("cuStreamQuery", other))
        control.settle()
        print(*(outcome("cuStreamSynchronize", each) for each in (stream, other, far)))
    """
    assert output_of(script, devices=2) == ["SUCCESS", "700", "ILLEGAL_ADDRESS", "ILLEGAL_ADDRESS", "SUCCESS"]
