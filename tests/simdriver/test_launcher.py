import re
import subprocess
import sys

import pytest

from tests.simdriver import build
from tests.simdriver.calls import ROOT, output_of
from tests.support import driver

pytestmark = pytest.mark.simulated


def launch(*arguments):
    command = [sys.executable, "-m", "tests.simdriver", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_command_runs_on_the_chosen_driver_and_its_status_is_kept():
    script = """
from tests.support import driver
print(driver.device_count(), driver.free_memory(2), driver.version())
raise SystemExit(7)"""
    options = ("--devices", "3", "--memory", "80 gib", "--driver-version", "12020")
    result = launch(*options, "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout.split()) == (7, ["3", str(80 << 30), "12020"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--devices", "17", "true"], 2, "from 0 to 16"),
        (["--memory", "4 bananas", "true"], 2, "a size like"),
        (["--driver-version", "12", "true"], 2, "12020 for 12.2"),
        (["no-such-command"], 127, "cannot run no-such-command"),
    ],
)
def test_a_wrong_call_is_explained(arguments, status, message):
    result = launch(*arguments)
    assert result.returncode == status
    assert message in result.stderr


def test_no_devices_means_no_device():
    assert output_of('print(outcome("cuInit", 0))', devices=0) == ["NO_DEVICE"]


@pytest.mark.parametrize(("visible", "names"), [("2,0", ["2", "0"]), ("1,-1,0", ["1"]), ("0,7,1", ["0"])])
def test_visible_devices_are_chosen_at_initialization(visible, names):
    script = f"""
        driver.library()
        os.environ["CUDA_VISIBLE_DEVICES"] = {visible!r}
        name = ctypes.create_string_buffer(64)
        for device in range(driver.device_count()):
            driver.call("cuDeviceGetName", name, 64, device)
            print(name.value.decode().split()[-1])
    """
    assert output_of(script, devices=3) == names


def test_a_large_device_can_be_filled_without_taking_host_memory():
    script = """
        size = 80 << 30
        base = driver.get("cuMemAddressReserve", size, 0, 0, 0)
        for ptr in range(base, base + size, 8 * PAGE):
            handle = driver.get("cuMemCreate", 8 * PAGE, page_properties(), 0)
            driver.call("cuMemMap", ptr, 8 * PAGE, 0, handle, 0)
        driver.call("cuMemSetAccess", base, size, grant(), 1)
        print(driver.free_memory(), outcome("cuMemCreate", unused(), PAGE, page_properties(), 0))
        print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() < 1 << 30)
    """
    assert output_of(script, memory="80GiB") == ["0", "OUT_OF_MEMORY", "True"]


@pytest.mark.parametrize("version", [12000, 12020, 12090, 13000, 13020])
def test_an_older_driver_lacks_what_came_later(version):
    features = {
        'hasattr(driver.library(), "cuStreamGetCaptureInfo_v2")': 12000,
        'hasattr(driver.library(), "cuStreamGetCaptureInfo_v3")': 12030,
        'hasattr(driver.library(), "cuMemGetDefaultMemPool")': 13000,
        'works("cuMemCreate", unused(), PAGE, page_properties(HOST_NUMA), 0)': 12020,
        'works("cuMemPoolCreate", unused(), pool_properties(max_size=CHUNK))': 12020,
        'works("cuMemPoolCreate", unused(), pool_properties(HOST))': 13000,
        'works("cuMemPoolCreate", unused(), pool_properties(allocation_type=MANAGED))': 13000,
        'works("cuDeviceGetAttribute", unused(), 142, 0)': 12090,
        'works("cuMemPoolGetAttribute", driver.get("cuDeviceGetMemPool", 0), 13, unused())': 13020,
    }
    script = f"works = lambda *call: driver.status(*call) == 0\nprint({', '.join(features)})"
    assert output_of(script, driver_version=version) == [str(version >= since) for since in features.values()]


def test_every_entry_point_is_exported():
    sources = "".join(path.read_text() for path in build.SOURCES.glob("*.cpp"))
    assert set(re.findall(r"^API (\w+)\(", sources, re.MULTILINE)) == set(build.exports())
    for symbol, since in build.exports().items():
        assert hasattr(driver.library(), symbol) == (since <= driver.version()), symbol
