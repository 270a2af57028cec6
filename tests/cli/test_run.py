"""`cymempool run`. A program that starts needs a process of its own."""

import importlib.util
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from cymempool.integrations import _launcher
from tests.support.processes import ROOT

ALLOCATE = """
from cuda.core import Device
device = Device(0)
device.set_current()
def allocate(mib):
    return device.allocate(mib << 20, stream=device.default_stream)
"""
SHOW = """
import atexit, pickle, sys
class Thing: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing()))).__name__))
print(__name__, __file__, sys.argv, sys.path[0], sorted(set(globals()) - {"__annotations__", "__cached__"}))
"""


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for variable in _launcher.VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    return tmp_path


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100)


def run(folder, source, *options):
    (folder / "job.py").write_text(textwrap.dedent(source))
    return python("-m", "cymempool", "run", *options, "job.py")


@pytest.mark.parametrize(
    ("flag", "program"),
    [("-B", ["tools/job.py"]), ("-B", ["-m", "tools.job"]), ("-B", ["tools"]), ("-P", ["tools"])],
)
@pytest.mark.parametrize("ending", ["sys.exit(7)", "1 / 0"])
def test_a_program_sees_and_gives_what_it_would_under_python(folder, flag, program, ending):
    (folder / "tools").mkdir()
    for name, source in {"__init__": "", "job": SHOW + ending, "__main__": SHOW + ending}.items():
        (folder / "tools" / f"{name}.py").write_text(source)
    words = [*program, "--limit", "a b", "-m", "--", "-h"]

    theirs, ours = python(flag, *words), python(flag, "-m", "cymempool", "run", "--limit", "1GiB", *words)

    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert ours.stderr == theirs.stderr + "cymempool: no library allocated from the pool\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name a script"),
        (["-m"], 2, "name a script"),
        (["missing.py"], 1, "missing.py: No such file"),
        (["--limit", "lots", "job.py"], 2, "not a size"),
        (["--allocator", "", "job.py"], 2, "no allocator is named"),
        (["--stacks", "job.py"], 2, "--stacks needs"),
        (["--trace", "job.py", "job.py"], 2, "different files"),
        (["--trace", "t.csv.gz", "job.py"], 2, "plain CSV"),
        (["--report", "page.txt", "job.py"], 2, "end the name in .html"),
        (["--report", "nowhere/page.html", "job.py"], 1, "cannot be written there"),
        (["--report", "job.py/page.html", "job.py"], 1, "cannot be written there"),
    ],
)
def test_a_wrong_call_is_one_line_and_the_program_does_not_start(folder, arguments, status, message):
    (folder / "job.py").write_text("print('started')")

    result = python("-m", "cymempool", "run", *arguments)

    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (status, "", 1)
    assert message in result.stderr
    assert os.listdir(folder) == ["job.py"]


def test_ranks_may_not_share_a_file(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")

    cli("run", "--trace", "job.csv", "job.py").fails(2, "all 4 ranks would write job.csv; put {rank}")


@pytest.mark.gpu
@needs("cuda.core")
def test_it_ends_with_the_peaks_and_a_page_that_names_the_leak(folder):
    source = "import os, sys\nleaked = allocate(3)\nallocate(5).close()\nos.chdir('/')\n"
    source += "with open(os.devnull, 'w') as sys.stderr: pass\n"

    result = run(folder, ALLOCATE + source, "--report", "page.html")

    assert result.returncode == 0, result.stderr
    assert "peak use on device 0: cuda.core 8.0 MiB; 8.0 MiB at once, in " in result.stderr
    leaks = (folder / "page.html").read_text().partition(">Leaks<")[2]
    assert all(text in leaks for text in ("3.0 MiB", "cuda.core", "job.py:6 in allocate"))
    assert sorted(os.listdir(folder)) == ["job.py", "page.html"]


@pytest.mark.gpu
@needs("cuda.core")
def test_a_rank_that_is_killed_after_running_out_of_memory_has_left_its_page(folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    source = "import os\nkept = allocate(6)\ntry:\n    allocate(4)\nfinally:\n    os.kill(os.getpid(), 9)\n"

    result = run(folder, ALLOCATE + source, "--limit=8MiB", "--trace=t{rank}.csv", "--report=r{rank}.html")

    assert result.returncode == -9
    assert "2 ranks, so its pools are cuda-slabs" in result.stderr
    assert "A request for 4.0 MiB by cuda.core" in (folder / "r0.html").read_text()
    assert "allocate failure" in (folder / "t0.csv").read_text()


@pytest.mark.simulated
@needs("cuda.core")
def test_a_closed_stderr_does_not_change_the_out_of_memory_error(folder):
    source = "import os, sys\nwith open(os.devnull, 'w') as sys.stderr: pass\nkept = allocate(1)\n"
    source += "try:\n    allocate(9)\nexcept Exception as error:\n    print(error)\n"

    result = run(folder, ALLOCATE + source, "--limit=8MiB", "--report=page.html")

    assert "cannot allocate 9.0 MiB" in result.stdout


@pytest.mark.simulated
@needs("cuda.core")
def test_a_forked_child_is_on_the_pool_and_leaves_the_report_to_its_parent(folder):
    source = f"import os\nif os.fork() == 0:\n{textwrap.indent(ALLOCATE, '    ')}    allocate(9)\nos.wait()\n"

    result = run(folder, source, "--limit=8MiB", "--report=page.html")

    assert result.returncode == 0, result.stderr
    assert "cannot allocate 9.0 MiB" in result.stderr
    assert result.stderr.count("page.html") == result.stderr.count("no library allocated") == 1


@pytest.mark.real
@needs("torch", "cupy")
def test_the_page_of_a_pytorch_and_cupy_script_names_each_leaks_library_and_line(folder):
    source = """\
        import cupy, torch
        history = []
        for step in range(10):
            batch = torch.ones(1 << 20, device="cuda") * step
            history.append(cupy.from_dlpack(batch) + 1)
            history.append(batch[:1024].clone())
        del batch
    """

    result = run(folder, source, "--report", "page.html")

    assert result.returncode == 0, result.stderr
    rows = (folder / "page.html").read_text().partition(">Leaks<")[2].split("<tr")
    for texts in (("40.0 MiB", "cupy", "job.py:5 in"), ("40.0 KiB", "torch", "job.py:6 in")):
        assert any(all(text in row for text in texts) for row in rows), rows


@pytest.mark.real
@needs("torch")
def test_it_is_the_program_of_each_rank_under_torchrun(folder):
    """NCCL takes one rank for each GPU, so these two talk through Gloo."""
    source = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.full((1 << 20,), dist.get_rank() + float(sys.argv[1]), device="cuda")
        dist.all_reduce(total)
        assert total[-1].item() == 21
        dist.destroy_process_group()
    """
    (folder / "job.py").write_text(textwrap.dedent(source))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"

    result = python(*f"{torchrun} -m cymempool run --report r{{rank}}.html job.py 10".split())

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("its pools are cuda-slabs") == 1
    for rank in range(2):
        assert f"rank {rank}: peak use on device 0: torch 4.0 MiB" in result.stderr
        assert "job.py:4 in" in (folder / f"r{rank}.html").read_text()
