"""`cm.install`, with stand-ins for the libraries and then with those that are here."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest

import cymempool as cm
from cymempool.integrations import _imports, _install, _pools
from tests.support.processes import finish, run_python, start_python


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Makes the libraries `early` (imported), `late` (not yet) and `absent`, and lists what happens."""
    happened = []
    table = {
        name: _install._Library(name, f"lib_{name}", f"lib_{name}") for name in ("early", "late", "absent")
    }
    monkeypatch.setattr(_install, "_LIBRARIES", table | {"jax": _install._Library("jax", "lib_late", None)})
    monkeypatch.setattr(_imports, "_waiting", {})
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.delitem(sys.modules, "jax._src.xla_bridge", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lib_absent").mkdir()
    for name in ("early", "late"):
        (tmp_path / f"lib_{name}.py").write_text("whole = True")

        def prepare(name=name):
            assert sys.modules[f"lib_{name}"].whole
            return lambda: happened.append(name)

        monkeypatch.setitem(sys.modules, f"cymempool.integrations.{name}", SimpleNamespace(_prepare=prepare))
    importlib.import_module("lib_early")
    yield happened
    for name in table:
        sys.modules.pop(f"lib_{name}", None)


def refuse():
    raise cm.Error("too late")


def test_a_library_is_taken_over_now_or_at_its_import(events):
    assert cm.install() == cm.install() == ("early", "late")
    assert (events, "lib_late" in sys.modules) == (["early", "early"], False)
    assert importlib.util.find_spec("lib_late").loader.get_source("lib_late") == "whole = True"

    late = importlib.import_module("lib_late")

    assert events == ["early", "early", "late"]
    assert type(late.__loader__) is type(late.__spec__.loader) is importlib.machinery.SourceFileLoader


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_finder_of_the_old_kind_does_not_break_the_import(events):
    sys.meta_path.insert(0, SimpleNamespace(find_module=lambda name, path: None))
    cm.install()

    importlib.import_module("lib_late")

    assert events == ["early", "late"]


@pytest.mark.parametrize("libraries", ["late", ["late"], iter(["late", "late"])])
def test_only_the_libraries_that_are_named_are_taken_over(events, libraries):
    assert cm.install(libraries=libraries) == ("late",)
    assert events == []


def test_one_that_refuses_leaves_everything_as_it_was(events, monkeypatch):
    importlib.import_module("lib_late")
    monkeypatch.setattr(sys.modules["cymempool.integrations.late"], "_prepare", refuse)

    with pytest.raises(cm.Error, match="too late"):
        cm.install("cuda-pool", limit="1GiB")

    assert (events, _pools._name, _pools._limit) == ([], None, None)


def test_one_that_refuses_at_its_import_fails_that_import(events, monkeypatch):
    monkeypatch.setattr(sys.modules["cymempool.integrations.late"], "_prepare", refuse)
    cm.install()

    for _ in range(2):
        with pytest.raises(cm.Error, match="too late"):
            importlib.import_module("lib_late")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"allocator": "arena"}, ValueError, "no allocator is named 'arena'"),
        ({"allocator": ""}, ValueError, "no allocator is named ''"),
        ({"allocator": "host-arena"}, ValueError, "gives host memory"),
        ({"allocator": 0}, TypeError, "set_device_pool"),
        ({"limit": "lots"}, ValueError, "not a size"),
        ({"limit": 0.8}, TypeError, "not float"),
        ({"allocator": "cuda-async", "limit": "1GiB"}, ValueError, "takes no limit"),
        ({"libraries": ["pytorch"]}, ValueError, "the names are early, late"),
        ({"libraries": ["early", "absent"]}, ModuleNotFoundError, "lib_absent is not installed"),
        (
            {"allocator": "cuda-arena", "libraries": ["jax"]},
            ValueError,
            "no allocator but 'cuda-default-pool'",
        ),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(events, arguments, error, message):
    with pytest.raises(error, match=message):
        cm.install(**arguments)

    assert (events, _imports._waiting, _pools._name, _pools._limit) == ([], {}, None, None)


@pytest.mark.gpu
def test_a_bare_second_call_keeps_the_settings(events):
    cm.install("cuda-slabs", limit="64MiB")
    cm.install()

    assert _pools.pool_for(0).limit == 64 << 20


@pytest.mark.gpu
def test_our_own_tensors_start_the_installed_pool(events):
    cm.install(limit="64MiB")
    assert cm.get_device_pool(0) is None

    assert cm.Tensor(8).buffer.allocator is cm.get_device_pool(0)
    assert cm.get_device_pool(0).limit == 64 << 20
    assert cm.ExecutionContext(cm.Stream(cm.HOST)).pool is None


@pytest.mark.parametrize("arguments", [{"allocator": "cuda-default-pool"}, {"libraries": ["jax"]}])
def test_jax_comes_with_the_default_pool(events, arguments):
    assert "jax" in cm.install(**arguments)

    assert _pools.chosen_name() == "cuda-default-pool"
    assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"


def test_jax_that_has_started_is_refused(events, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends={"cuda": None}))

    with pytest.raises(cm.Error, match="before its first computation"):
        cm.install("cuda-default-pool")


@pytest.mark.parametrize(("cuda", "taken"), [(None, False), ("13.0", True)])
def test_a_pytorch_that_was_built_for_the_cpu_is_left_out(tmp_path, cuda, taken):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}")

    source = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); print('torch' in cm.install())"

    assert run_python(source) == f"{taken}\n"


def test_it_imports_no_library_and_loads_no_driver():
    run_python("""
        import sys
        cm.install(limit="50%")
        assert not {"torch", "cupy", "numba", "cuda.core", "rmm", "jax"} & set(sys.modules)
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)


@pytest.mark.gpu
def test_imports_start_no_driver_and_a_forked_child_and_an_exit_with_live_arrays_are_harmless():
    pytest.importorskip("cuda.core")
    run_python("""
        import importlib, os
        from tests.integrations import libraries
        from tests.simdriver import control
        kinds = {"numba": libraries.Numba, "cuda.core": libraries.CudaCore}
        if not control.active():
            kinds |= {"cupy": libraries.CuPy, "rmm": libraries.Rmm}
        names = [name for name in cm.install() if name in kinds]
        for name in names:
            importlib.import_module("numba.cuda" if name == "numba" else name)
        assert driver.library().cuCtxGetCurrent(None) == 3, "the driver was started"

        driver.call("cuCtxSetCurrent", driver.primary_context(0))
        faces = [kinds[name]() for name in names]
        arrays = [face.array(1 << 20) for face in faces]
        assert cm.get_device_pool(0).stats().used == len(names) << 20
        assert [driver.context_is_active(device) for device in range(1, cm.device_count())].count(True) == 0
        if (child := os.fork()) == 0:
            del arrays[: names.index("cuda.core")], arrays[1:]  # cuda.core itself would call the driver.
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.real
def test_jax_and_cupy_draw_on_one_pool():
    if not all(map(importlib.util.find_spec, ("jax", "cupy"))):
        pytest.skip("needs JAX and CuPy")
    source = """
        assert cm.install(libraries=["jax", "cupy"]) == ("cupy", "jax")
        import cupy, jax
        ours, theirs = cupy.empty(1 << 20), jax.device_put(cupy.ones(1 << 20).get())
        pools = {driver.owning_pool(ptr) for ptr in (ours.data.ptr, theirs.unsafe_buffer_pointer())}
        assert pools == {cm.get_device_pool(0).handle}, (pools, theirs.devices())
        assert (reserved := cm.get_device_pool(0).attributes.reserved_mem_current) < 1 << 30, reserved
    """
    finish(start_python(source), quiet=False)
