"""What the sdist and the wheel hold, and that every way of installing gives a working command."""

import json
import platform
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path, PurePath

import pytest

from tests.packaging.commands import ROOT, run

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree as it is now, without what git ignores."""
    checkout = tmp_path_factory.mktemp("checkout")
    run("git", "init", cwd=checkout)
    run("git", "--git-dir", checkout / ".git", "--work-tree", ".", "add", ".", cwd=ROOT)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=checkout)
    run("git", "reset", "--hard", cwd=checkout)
    return checkout


@pytest.fixture(scope="module")
def build_log(checkout):
    """Builds the sdist, and then the wheel from it, as for a release."""
    return run(sys.executable, "-m", "tools.build_wheel", cwd=checkout)


@pytest.fixture(scope="module")
def sdist(checkout, build_log):
    (sdist,) = checkout.glob("dist/*.tar.gz")
    return sdist


@pytest.fixture(scope="module")
def wheel(checkout, build_log):
    (wheel,) = checkout.glob("dist/*.whl")
    return wheel


@pytest.fixture(scope="module")
def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.fixture(scope="module", params=["wheel", "sdist", "git_url"])
def installed(request, tmp_path_factory):
    """The bin folder of a new virtual environment."""
    folder = tmp_path_factory.mktemp(request.param)
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/pip", "install", "--no-compile", request.getfixturevalue(request.param), cwd=folder)
    return folder / "bin"


def package_files(checkout, *patterns):
    files = (path for pattern in patterns for path in (checkout / "cymempool").rglob(pattern))
    return {path.relative_to(checkout) for path in files}


def test_build_gives_no_warning(build_log):
    assert not re.findall(r"(?im)^.*warning:.*$", build_log)


def test_sdist_builds_from_its_build_requirement_and_needs_no_toolkit(build_log):
    header = re.search(r"building from (\S+)", build_log)[1]

    assert re.search(r"/build-env-[^/]+/.*/nvidia/cu\d+/include/cuda\.h$", header)


def test_sdist_holds_the_sources_and_nothing_else(checkout, sdist):
    with tarfile.open(sdist) as archive:
        files = {Path(*PurePath(member.name).parts[1:]) for member in archive if member.isfile()}

    folders = {path.parts[0] for path in files if len(path.parts) > 1}
    assert folders == {"codegen", "cymempool", "cymempool.egg-info"}
    assert {path for path in files if path.parts[0] == "cymempool"} == package_files(checkout, "*.*")
    assert not any(path.name == "cuda.h" for path in files)


def test_wheel_holds_modules_stubs_and_data_and_nothing_else(checkout, wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {Path(name) for name in archive.namelist() if not re.search(r"\.dist-info/|/$", name)}
    modules = {path for path in files if path.suffix == ".so"}
    internal = {path for path in package_files(checkout, "*.pyx", "*.pxd") if path.parts[1] != "include"}

    assert len(modules) == len(package_files(checkout, "*.pyx")) + 1
    assert files - modules == package_files(checkout, "*.*") - internal | {Path("cymempool.pth")}
    assert {Path("cymempool/py.typed"), Path("cymempool/_core/buffer.pyi")} <= files


def test_wheel_runs_on_an_old_glibc_and_looks_for_no_other_library(wheel, tmp_path):
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel, cwd=tmp_path).split())
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    dynamic = run("readelf", "--dynamic", *tmp_path.rglob("*.so"), cwd=tmp_path)

    assert wheel.name.endswith(f"-manylinux_2_28_{platform.machine()}.whl")
    assert int(re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', verdict)[1]) <= 28
    assert "libc.so.6" in dynamic
    assert not re.findall(r"RPATH|RUNPATH|libcuda|libstdc|libpython", dynamic)


def test_with_no_compiler_the_wheel_installs_and_runs_and_uses_a_prepared_bridge(checkout, wheel, tmp_path):
    bare, python = tmp_path / "bin", tmp_path / "bin/python"
    no_compiler = ("env", "-u", "CC", "-u", "CXX", f"PATH={bare}", f"XDG_CACHE_HOME={tmp_path / 'cache'}")
    simulated = (sys.executable, "-m", "tests.simdriver", "--", *no_compiler)
    pip = (python, "-m", "pip", "install", "--no-compile", "--only-binary=:all:")
    code = "import rmm, cymempool as cm; cm.install(); resource = rmm.mr.get_per_device_resource(0); "
    code += "resource.allocate(1000); print(type(resource).__name__, cm.usage()[0].libraries)"
    run(sys.executable, "-m", "venv", tmp_path, cwd=tmp_path)
    run(*no_compiler, *pip, wheel, "rmm-cu13==26.10.*", "cuda-toolkit[cudart,crt]==13.*", cwd=tmp_path)

    unprepared = run(*simulated, python, "-P", "-c", code, cwd=checkout)
    refusal = run(*no_compiler, "cymempool", "prepare", cwd=tmp_path, succeeds=False)
    run(bare / "cymempool", "prepare", cwd=tmp_path)  # with a compiler, and with no driver
    run(python, "-m", "pip", "uninstall", "--yes", "nvidia-cuda-crt", "nvidia-cuda-runtime", cwd=tmp_path)
    prepared = run(*simulated, python, "-P", "-c", code, cwd=checkout)

    assert "no C++ compiler was found" in unprepared
    assert unprepared.endswith("CallbackMemoryResource {'rmm': 1000}\n")
    assert "cannot prepare rmm: no C++ compiler was found" in refusal
    assert prepared == "CymempoolResource {'rmm': 1000}\n"


def test_replay_runs(installed):
    output = run(installed / "cymempool", "replay", "-m", "host-arena", "--json", cwd=installed)

    result = json.loads(output.splitlines()[-1])
    assert result["events"] > 0
    assert result["peak_reserved"] >= result["peak_used"] > 0


def test_the_variable_installs_and_without_it_nothing_is_imported(installed):
    code = "import sys; print(getattr(sys.modules.get('cymempool.integrations._pools'), '_limit', None), "
    code += "'cymempool' in sys.modules)"

    for switch, expected in (("1", "3MiB True\n"), ("", "None False\n")):
        variables = [f"CYMEMPOOL_INSTALL={switch}", "CYMEMPOOL_LIMIT=3MiB"]
        assert run("env", *variables, installed / "python", "-c", code, cwd=installed) == expected


def test_example_extension_builds_against_the_wheel(checkout, wheel, tmp_path):
    python, example = (
        tmp_path / "bin/python",
        shutil.copytree(checkout / "examples/extension", tmp_path / "example"),
    )
    run(sys.executable, "-m", "venv", tmp_path, cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", wheel, "Cython", "setuptools>=77", cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-build-isolation", example, cwd=tmp_path)
    code = (
        "import scratch, workspace, cymempool as cm; cm.set_device_pool(cm.HOST, pool := cm.Arena(cm.HOST)); "
    )
    code += "kept = workspace.Workspace(1000, cm.HOST); print(pool.stats().used)"

    assert run(python, "-c", code, cwd=tmp_path) == "1000\n"


def test_import_loads_nothing_heavy(installed):
    code = "import sys; from cymempool import Arena; "
    code += "print(*sys.modules, *open('/proc/self/maps').read().split('/'))"
    loaded = set(run(installed / "python", "-c", code, cwd=installed).split())

    assert "cymempool._driver.cuda" in loaded
    assert not loaded & {"numpy", "rich", "asyncio", "cuda.pathfinder"}
    assert not any(name.startswith("libcuda") for name in loaded)


def test_oldest_allowed_tools_read_the_header_and_find_the_driver(checkout, wheel, tmp_path):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())
    required = project["build-system"]["requires"] + project["project"]["dependencies"]
    oldest = {name.replace(">=", "==") for name in required if re.match("cuda-pathfinder|pycparser", name)}
    python, command = tmp_path / "bin/python", tmp_path / "bin/cymempool"
    run(sys.executable, "-m", "venv", tmp_path, cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", wheel, "nvidia-cuda-runtime", *oldest, cwd=tmp_path)

    run(python, "-m", "codegen", "--out", tmp_path / "generated", cwd=checkout)
    output = run(python, "-m", "tests.simdriver", "--", command, "replay", "--json", cwd=checkout)

    assert json.loads(output.splitlines()[-1])["allocator"] == "cuda-arena"
