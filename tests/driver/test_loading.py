"""What happens before there is a driver, with none, and with an older one."""

import os

import pytest

import cymempool as cm
from tests.simdriver import control, environment
from tests.support.processes import run_python


def test_import_and_host_memory_load_nothing_heavy():
    run_python(
        """
        import sys
        with cm.ExecutionContext(pool=cm.Arena(cm.HOST)).allocate(100):
            assert not {"numpy", "rich", "asyncio", "cuda.pathfinder"} & set(sys.modules)
            assert "libcuda" not in open("/proc/self/maps").read()
        """
    )


def test_with_no_device_the_count_is_zero_and_device_calls_say_why():
    output = run_python(
        """
        assert cm.device_count() == 0
        pinned = lambda: cm.Arena(cm.HOST, pinned=True)
        for make in (cm.Arena, cm.MemPool, cm.Stream, cm.ExecutionContext, pinned):
            try:
                make()
            except cm.NoDeviceError as error:
                print(error)
        assert cm.Arena(cm.HOST).allocate(1).ptr
        """,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert len([line for line in output.splitlines() if "CUDA driver" in line]) == 5


@pytest.mark.simulated
def test_with_no_driver_installed_the_error_names_the_library():
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    output = run_python(
        """
        if not driver.available():
            try:
                cm.Arena(0)
            except cm.NoDeviceError as error:
                print(cm.device_count(), error)
        """,
        env=env,
    )
    if not output:
        pytest.skip("this machine has a real driver")
    assert output.startswith("0 no CUDA driver is installed: libcuda.so.1")


@pytest.mark.simulated
@pytest.mark.parametrize("version", [12000, 12020, 13000])
def test_this_build_runs_on_any_driver_and_names_what_it_lacks(version):
    output = run_python(
        """
        stream = cm.Stream(0)
        for allocator in (cm.Arena(0), cm.MemPool(0)):
            with driver.Capture(stream) as graph:
                buffer = allocator.allocate(64, stream)
                driver.fill(buffer.ptr, 64, 7, stream)
            graph.launch()
            assert driver.read(buffer.ptr, 64, stream) == bytes([7]) * 64
        try:
            print(cm.Arena(cm.HOST, pinned=True).allocate(1).size)
        except cm.UnsupportedError as error:
            print(error)
        """,
        env=environment(driver_version=version),
    )
    if cm.build_info.cuda_version < 12020:
        assert "needs the header of CUDA 12.2 or later, and cymempool was built with that of 12." in output
    elif version < 12020:
        assert "needs a driver for CUDA 12.2 or later, and this one is for 12.0" in output
    else:
        assert output == "1\n"


def test_build_info_agrees_with_the_release():
    info = cm.build_info
    assert info.location_layout == ("union" if info.cuda_version >= 13020 else "int")
    assert ("pinned-arena" in info.features) == (info.cuda_version >= 12020)
    assert ("managed-pool" in info.features) == (info.cuda_version >= 13000)


@pytest.mark.simulated
def test_a_driver_error_names_its_call_and_code():
    with control.fail("cuStreamCreate", "INVALID_VALUE"), pytest.raises(cm.CudaError) as caught:
        cm.Stream(0)

    error = caught.value
    assert (error.call, error.code, error.name) == ("cuStreamCreate", 1, "CUDA_ERROR_INVALID_VALUE")
    assert str(error) == "cuStreamCreate failed with CUDA_ERROR_INVALID_VALUE (1)"
