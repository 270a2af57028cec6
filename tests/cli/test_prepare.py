"""`cymempool prepare`, with stand-ins for PyTorch and the compiler. tests/packaging prepares the real RMM."""

import os
import shlex
import stat
import sys
from types import SimpleNamespace

import pytest

from cymempool.integrations._bridge.build import BuildError, load
from cymempool.integrations._torch.build import recipe_for, target_of
from tests.integrations.test_torch_build import COMPILER

TORCH = """
from torch import version
__version__ = "2.11.0"
compiled_with_cxx11_abi = lambda: True
"""


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    """A Python environment that has PyTorch and no RMM."""
    packages = tmp_path / "lib/packages"
    (packages / "torch").mkdir(parents=True)
    (packages / "torch/__init__.py").write_text(TORCH)
    (packages / "torch/version.py").write_text("cuda, git_version = '13.0', 'abc'")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-c", COMPILER, str(tmp_path / "log")]))
    monkeypatch.setitem(sys.modules, "rmm", None)
    for name in ("torch", "torch.version"):
        monkeypatch.setitem(sys.modules, name, None)  # so that what was there, or nothing, is put back
        del sys.modules[name]
    return SimpleNamespace(torch=packages / "torch", prepared=tmp_path / "lib/cymempool")


def test_any_user_then_needs_no_compiler_and_no_cache(cli, environment, tmp_path, monkeypatch):
    earlier = os.umask(0o077)
    try:
        status, out, _ = cli("prepare")
    finally:
        os.umask(earlier)
    (library,) = environment.prepared.glob("*.so")
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    target = target_of(sys.modules["torch"])

    assert (status, out) == (0, f"PyTorch 2.11.0: {library}\n")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (environment.prepared, library)] == [0o755] * 2
    assert load(recipe_for(target)).answer() == 42
    assert not (tmp_path / "cache").exists()
    assert cli("prepare", "torch")[:2] == (0, out)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.raises(BuildError):
        load(recipe_for(target._replace(version="2.12.0")))


def test_a_failed_build_fails_the_command(cli, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'echo error: no cuda.h >&2; exit 1'")

    status, out, errors = cli("prepare")

    assert (status, out) == (1, "")
    assert "cannot prepare torch: sh failed against PyTorch 2.11.0: error: no cuda.h" in errors


def test_an_environment_that_cannot_be_written_is_named(cli, environment, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # since root can write anywhere

    status, _, errors = cli("prepare")

    assert status == 1
    assert f"cannot write to {environment.prepared}: Permission denied" in errors


def test_a_library_that_cannot_be_imported_fails_the_command(cli, environment):
    (environment.torch / "__init__.py").write_text("raise OSError('libcudnn.so is missing')")

    status, _, errors = cli("prepare")

    assert status == 1
    assert "importing it fails: OSError: libcudnn.so is missing" in errors


def test_a_pytorch_with_no_cuda_needs_nothing(cli, environment):
    (environment.torch / "version.py").write_text("cuda = None")

    status, out, _ = cli("prepare")

    assert status == 0
    assert out.startswith("Nothing to prepare")


@pytest.mark.parametrize(("name", "cause"), [("cupy", "has no bridge"), ("rmm", "not installed")])
def test_a_wrong_name_prepares_nothing(cli, environment, name, cause):
    status, _, errors = cli("prepare", "torch", name)

    assert status == 2
    assert cause in errors
    assert not environment.prepared.exists()
