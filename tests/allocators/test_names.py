"""The registry of names, and `memory_type_of`."""

import ctypes
import sys

import pytest

import cymempool as cm
from cymempool._allocators import names
from cymempool._base.sizes import host_memory
from cymempool._driver.features import usable_features
from tests.support import driver

BUILT_IN = {
    "host": "host",
    "host-arena": "host",
    "cuda": "cuda",
    "cuda-async": "cuda",
    "cuda-pool": "cuda",
    "cuda-arena": "cuda",
    "cuda-managed": "cuda-managed",
    "cuda-pinned": "cuda-pinned",
    "pinned-arena": "cuda-pinned",
}
UCX = "UCX_CUDA_COPY_ASYNC_MEM_TYPE"
PLUGIN = """
import cymempool as cm

def roomy(device):
    return cm.Arena(cm.HOST, limit=12345678)

def untyped(device):
    return cm.Arena(cm.HOST)

roomy.memory_type = lambda: "host"
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(names, "_registered", dict(names._registered))
    monkeypatch.setattr(names, "_discovered", True)
    monkeypatch.delenv(UCX, raising=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*entries):
        (tmp_path / "some_plugin.py").write_text(PLUGIN)
        metadata = tmp_path / "some_plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: some-plugin\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("\n".join(["[cymempool.allocators]", *entries]))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(names, "_discovered", False)

    yield install
    sys.modules.pop("some_plugin", None)


def test_built_in_names_and_their_types():
    assert {name: names.memory_type_of_name(name) for name in cm.allocator_names()[:9]} == BUILT_IN


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.gpu] * (kind != "host")) for name, kind in BUILT_IN.items()],
)
def test_driver_agrees_with_each_names_type(name):
    if name == "pinned-arena" and name not in usable_features():
        pytest.skip("the header or the driver lacks pinned pages")
    allocator = cm.create_allocator(name)

    with allocator.allocate(1000, cm.SYNC) as buffer:
        assert cm.memory_type_of(buffer.ptr + 999) == allocator.memory_type == BUILT_IN[name]
    assert (allocator.device == cm.HOST) == (BUILT_IN[name] in ("host", "cuda-pinned"))


def test_unknown_address_is_host_memory_and_others_are_refused():
    assert cm.memory_type_of(ctypes.addressof(ctypes.c_int())) == "host"
    for ptr, error in ((0, ValueError), (-1, ValueError), (2**64, ValueError), ("1", TypeError)):
        with pytest.raises(error):
            cm.memory_type_of(ptr)


def test_register_create_and_unregister():
    asked, kind = [], ["host"]
    cm.register_allocator("mine", lambda d: asked.append(d) or cm.Arena(cm.HOST), memory_type=lambda: kind[0])

    allocator = cm.create_allocator("mine", 3)
    kind[0] = "cuda-pinned"

    assert (asked, names.memory_type_of_name("mine")) == ([3], "cuda-pinned")
    cm.unregister_allocator("mine")
    assert "mine" not in cm.allocator_names()
    assert allocator.allocate(1).ptr


@pytest.mark.parametrize(
    ("name", "factory", "memory_type", "error", "message"),
    [
        ("host", print, "host", ValueError, "already registered"),
        ("a,b", print, "host", ValueError, "no comma"),
        ("", print, "host", ValueError, "one word"),
        (1, print, "host", TypeError, "text"),
        ("mine", None, "host", TypeError, "callable"),
        ("mine", print, "rocm", ValueError, "one of cuda"),
    ],
)
def test_bad_registration_changes_nothing(name, factory, memory_type, error, message):
    before = dict(names._registered)

    with pytest.raises(error, match=message):
        cm.register_allocator(name, factory, memory_type=memory_type)

    assert names._registered == before


@pytest.mark.parametrize("use", [cm.create_allocator, cm.unregister_allocator])
def test_unknown_name_lists_those_that_exist(use):
    with pytest.raises(ValueError, match=", ".join(BUILT_IN)):
        use("CUDA")


def test_factory_must_give_an_allocator():
    cm.register_allocator("mine", lambda device: 5, memory_type="host")

    with pytest.raises(TypeError, match="'mine' returned int"):
        cm.create_allocator("mine")


def test_entry_points_load_only_when_needed(install):
    install("roomy = some_plugin:roomy")

    cm.create_allocator("host")
    assert "some_plugin" not in sys.modules

    assert cm.create_allocator("roomy").limit == 12345678
    assert names.memory_type_of_name("roomy") == "host"
    cm.unregister_allocator("roomy")
    assert "roomy" not in cm.allocator_names()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("host = some_plugin:roomy", "already registered"),
        ("bad = some_plugin:untyped", "no memory_type"),
        ("bad = no_such_module:roomy", "no_such_module"),
    ],
)
def test_bad_entry_point_is_left_out_with_a_warning(install, entry, message):
    install(entry, "roomy = some_plugin:roomy")

    with pytest.warns(RuntimeWarning, match=message):
        found = cm.allocator_names()

    assert ("roomy" in found, "bad" in found) == (True, False)
    assert cm.create_allocator("host").stats().limit is None


def test_ucx_setting_is_read_late(monkeypatch):
    for setting, label in (
        ("cuda-managed", "cuda-managed"),
        ("cuda", "cuda"),
        (" CUDA-Managed", "cuda-managed"),
    ):
        monkeypatch.setenv(UCX, setting)
        assert names.memory_type_of_name("cuda-async") == label

    monkeypatch.setenv(UCX, "rocm")
    with pytest.warns(RuntimeWarning, match=UCX):
        assert names.memory_type_of_name("cuda-async") == "cuda"


@pytest.mark.gpu
def test_ucx_setting_is_only_a_label(monkeypatch):
    monkeypatch.setenv(UCX, "cuda-managed")
    allocator, stream = cm.create_allocator("cuda-async", 0), cm.Stream(0)
    assert allocator.memory_type == "cuda-managed"

    with driver.Gate(stream):
        with allocator.allocate(4096, stream) as buffer:
            ptr = buffer.ptr
            assert (cm.memory_type_of(ptr), buffer.__dlpack_device__()) == ("cuda", (2, 0))
            with pytest.raises((TypeError, BufferError)):
                memoryview(buffer)
        assert allocator.allocate(4096, stream).ptr == ptr  # Host-accessible memory would have had to wait.


@pytest.mark.gpu
def test_limits_by_name():
    if "pool-limit" not in usable_features():
        pytest.skip("the header or the driver lacks pool limits")
    for name in ("cuda-pool", "cuda-arena", "host-arena"):
        assert names.create_limited(name, 0, "64MiB").stats().limit == 64 << 20
    assert names.create_limited("cuda-pool", 0, None).stats().limit is None
    with pytest.raises(ValueError, match="takes no limit"):
        names.create_limited("cuda", 0, 1)


def test_host_refuses_more_than_there_is_without_asking_the_kernel():
    with pytest.raises(cm.OutOfMemoryError, match="more than the host can hold"):
        cm.create_allocator("host").allocate(host_memory() + 1)
