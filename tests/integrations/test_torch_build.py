"""The bridge's cache, with a stand-in for the compiler."""

import os
import shlex
import sys
from types import SimpleNamespace

import pytest

import cymempool as cm
from cymempool.integrations._bridge.build import BuildError, load
from cymempool.integrations._torch.build import Target, recipe_for
from cymempool.integrations.torch import install
from tests.support.processes import finish, run_python, start_python

COMPILER = """
import subprocess, sys, time
print(file=open(sys.argv[1], "a"))
time.sleep(0.2)
source = b"int answer(void) { return 42; }"
subprocess.run(["cc", "-shared", "-xc", "-", "-o", sys.argv[-1]], input=source, check=True)
"""
RANK = """
from pathlib import Path
from cymempool.integrations._bridge.build import load
from cymempool.integrations._torch.build import Target, recipe_for
print(load(recipe_for(Target(Path("torch"), "2.11", "abc", "13.0", True))).answer())
"""


def load_bridge(target):
    return load(recipe_for(target))


@pytest.fixture
def target(tmp_path):
    return Target(tmp_path, "2.11", "abc", "13.0", True)


@pytest.fixture(autouse=True)
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-c", COMPILER, str(tmp_path / "log")]))
    return lambda: len((tmp_path / "log").read_text())


def test_eight_ranks_compile_once(compilations):
    outputs = [finish(rank)[0] for rank in [start_python(RANK) for _ in range(8)]]

    assert outputs == ["42\n"] * 8
    assert compilations() == 1


def test_each_pytorch_has_its_own_and_a_cached_one_needs_no_compiler(target, compilations, monkeypatch):
    load_bridge(target)
    load_bridge(target._replace(version="2.12"))
    monkeypatch.setenv("CXX", "false")

    assert load_bridge(target).answer() == 42
    assert compilations() == 2


@pytest.mark.parametrize("size", [0, 2000])
def test_a_truncated_library_is_compiled_again(tmp_path, compilations, size):
    run_python(RANK)
    (library,) = tmp_path.glob("a cache/cymempool/*.so")
    os.truncate(library, size)

    assert run_python(RANK) == "42\n"
    assert compilations() == 2


def test_a_read_only_cache_needs_no_compiler(target, monkeypatch):
    load_bridge(target)
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # since root can write anywhere

    assert load_bridge(target).answer() == 42


def give_to_another_user(monkeypatch, given):
    def stat(path, **options):
        true = os.stat(path, **options)
        return SimpleNamespace(st_mode=true.st_mode, st_uid=os.geteuid() + 1) if path == given else true

    monkeypatch.setattr("pathlib.Path.stat", stat)


@pytest.mark.parametrize("mode", [0o775, 0o757, None])
def test_a_library_that_another_user_can_write_is_compiled_again(
    target, tmp_path, compilations, monkeypatch, mode
):
    load_bridge(target)
    (library,) = tmp_path.glob("a cache/cymempool/*.so")
    library.chmod(mode) if mode else give_to_another_user(monkeypatch, library)

    load_bridge(target)

    assert compilations() == 2


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, None])
def test_a_folder_that_another_user_can_write_is_neither_read_nor_written(
    target, tmp_path, compilations, monkeypatch, mode
):
    load_bridge(target)
    cache = tmp_path / "a cache" / "cymempool"
    cache.chmod(mode) if mode else give_to_another_user(monkeypatch, cache)
    files = {path: path.stat().st_ino for path in cache.iterdir()}

    with pytest.warns(RuntimeWarning, match="other users can write to .*a cache/cymempool"):
        assert load_bridge(target).answer() == 42

    assert compilations() == 2
    assert {path: path.stat().st_ino for path in cache.iterdir()} == files


def test_the_cache_works_under_any_umask(target, compilations):
    earlier = os.umask(0)
    try:
        load_bridge(target)
        load_bridge(target)
    finally:
        os.umask(earlier)

    assert compilations() == 1


def test_it_builds_with_no_usable_cache(target, tmp_path):
    (tmp_path / "a cache").touch()

    assert load_bridge(target).answer() == 42


def test_a_failure_gives_the_first_error_and_a_log(target, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo note >&2; echo error: no such method >&2; exit 1'")

    with pytest.raises(BuildError, match=r"PyTorch 2\.11: error: no such method; see .*\.log"):
        load_bridge(target)
    assert {path.suffix for path in tmp_path.glob("a cache/cymempool/*")} == {".lock", ".log"}


def failing_compiler(tmp_path, error):
    return shlex.join(["sh", "-c", f"echo >> {shlex.quote(str(tmp_path / 'log'))}; echo {error} >&2; exit 1"])


@pytest.mark.parametrize(
    ("error", "attempts"),
    [("bridge.cpp:14:2: error: no such method", 1), ("bridge.cpp:3:1: fatal error: no such file", 2)],
)
def test_only_an_error_in_the_source_is_remembered(
    target, tmp_path, compilations, monkeypatch, error, attempts
):
    monkeypatch.setenv("CXX", failing_compiler(tmp_path, error))

    for _ in range(2):
        with pytest.raises(BuildError, match=error):
            load_bridge(target)

    assert compilations() == attempts


def test_another_compiler_is_tried_after_a_remembered_error(target, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", failing_compiler(tmp_path, "bridge.cpp:14:2: error: no such method"))
        with pytest.raises(BuildError):
            load_bridge(target)

    assert load_bridge(target).answer() == 42


def test_a_failure_against_an_unknown_pytorch_does_not_blame_the_compiler(target, monkeypatch):
    monkeypatch.setenv("CXX", "false")

    with pytest.raises(BuildError) as failure:
        load_bridge(target._replace(version="3.0.0"))

    assert "a later cymempool" in failure.value.advice


OLD_PYTORCH = """
import sys, warnings
from unittest.mock import MagicMock
import cymempool as cm
torch = sys.modules["torch"] = MagicMock(__version__="2.5.1+cu124", __path__=["torch"], __spec__=MagicMock())
torch.cuda.get_allocator_backend.return_value = "native"
torch.cuda.is_initialized.return_value = False
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert cm.install(libraries=["torch"]) == ("torch",)
torch._C._cuda_changeCurrentAllocator.assert_called_once_with(torch._C._cuda_customAllocator.return_value)
for warning in caught:
    print(warning.message)
"""


def test_an_old_pytorch_gets_the_plain_hooks_and_one_warning_with_the_version_needed(tmp_path):
    (warning,) = run_python(OLD_PYTORCH).splitlines()

    assert "PyTorch 2.5.1+cu124 is too old" in warning
    assert "needs PyTorch 2.6 or later" in warning
    assert not (tmp_path / "log").exists()  # the compiler was not run


def test_a_failure_with_no_cache_names_no_log(target, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo error: no such method >&2; exit 1'")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)

    with pytest.raises(BuildError, match=r"error: no such method$"):
        load_bridge(target)


def test_a_missing_compiler_is_named(target, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="CXX names no-such-compiler"):
        load_bridge(target)

    monkeypatch.setenv("CXX", "/home/o'neil/bin/g++")
    with pytest.raises(BuildError, match="CXX is not a valid command line: No closing quotation"):
        load_bridge(target)

    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(BuildError, match=r"no C\+\+ compiler"):
        load_bridge(target)


def test_a_pytorch_with_no_cuda_is_refused_by_name_and_otherwise_left_alone(monkeypatch):
    torch = SimpleNamespace(__version__="2.11+cpu", version=SimpleNamespace(cuda=None))
    monkeypatch.setitem(sys.modules, "torch", torch)

    with pytest.raises(cm.UnsupportedError, match="without CUDA"):
        install()
    assert cm.install(libraries=["torch"]) == ("torch",)


def test_the_module_imports_no_pytorch_and_loads_no_driver():
    source = "import sys, cymempool.integrations.torch\n"
    source += "print('torch' in sys.modules, 'libcuda' in open('/proc/self/maps').read())"

    assert run_python(source) == "False False\n"
