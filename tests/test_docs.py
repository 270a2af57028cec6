"""The examples of the README and of every page in docs/ work as they stand.

A Python block that imports something starts a program, and one that does not continues the program before it.
A `print` that is followed by the comment `# ... TEXT ...` must print that text.
"""

import ast
import importlib.util
import os
import re
import shlex
import subprocess
import sys

import pytest

import cymempool as cm
from cymempool._cli import _parser
from cymempool._execution import memory
from tests.simdriver import control
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "benchmarks/traces/README.md"]
FRAMEWORKS = {"cudf", "cupy", "dask_cuda", "jax", "numba", "rmm", "torch"}  # They need the real driver.
CHANGES_THE_PROCESS = re.compile(r"install\(|integrations|__main__")


def blocks(text, language):
    """Yield the first line and the text of each fenced block in one of these languages."""
    for block in re.finditer(r"^( *)```(\w*)\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE):
        if re.fullmatch(language, block[2]):
            yield text.count("\n", 0, block.start()) + 2, re.sub(f"(?m)^{block[1]}", "", block[3])


def imports(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def programs(text):
    """Return each program by its first line, padded so that its lines have their numbers in the page."""
    found = {}
    for line, source in blocks(text, "python"):
        start = line if not found or re.search(r"(?m)^(import|from) ", source) else max(found)
        before = found.get(start, "")
        found[start] = before + "\n" * (line - 1 - before.count("\n")) + source
    return found


def commands(text):
    """Yield each call of `cymempool`. One with brackets is a synopsis."""
    for first, source in blocks(text, "sh|console|"):
        for offset, line in enumerate(source.splitlines()):
            call = re.search(r"(?:^|^\$ |/bin/|-m )cymempool ([a-z]+(?: .*)?)$", line)
            if call and not re.search(r"[\[\\]", line):
                yield first + offset, shlex.split(re.split(r" [|>&]", call[1])[0], comments=True)


def from_every_page(find):
    return [
        pytest.param(page, found, id=f"{page.relative_to(ROOT)}:{line}")
        for page in PAGES
        for line, found in dict(find(page.read_text())).items()
    ]


def run_here(source, name):
    names = set(cm.allocator_names())
    namespace = {}
    try:
        exec(compile(source, name, "exec"), namespace)
    except cm.UnsupportedError as error:
        if "or later" not in str(error):
            raise
        pytest.skip(str(error))
    finally:
        while namespace:
            namespace.popitem()  # newest first, as freeing a buffer may call what was defined before it
        memory._staging.clear()
        cm.set_default_policy(None)
        for added in set(cm.allocator_names()) - names:
            cm.unregister_allocator(added)


def run_apart(source, script):
    script.write_text(source)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    if too_old := re.search(r"UnsupportedError: (.* or later.*)\n\Z", done.stderr):
        pytest.skip(too_old[1])
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr  # as from a child process, whose failure the example may not check
    return done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "source"), from_every_page(programs))
def test_a_program_runs(page, source, tmp_path, monkeypatch, capsys):
    if missing := [name for name in sorted(imports(source)) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    frameworks = imports(source) & FRAMEWORKS
    if frameworks and control.active():
        pytest.skip(f"{', '.join(sorted(frameworks))} cannot run on the simulated driver")
    if "distributed" in imports(source) and control.active():
        # Dask's workers ask RMM for its current device if it is installed, and that needs the CUDA runtime.
        (tmp_path / "rmm.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)

    if frameworks or CHANGES_THE_PROCESS.search(source):
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        printed = run_apart(source, tmp_path / "example.py")
    else:
        run_here(source, str(page))
        printed = capsys.readouterr().out

    for promised in re.findall(r"(?m)print\(.*\) +# \.\.\. (.*) \.\.\.$", source):
        assert promised in printed


@pytest.mark.parametrize(("page", "arguments"), from_every_page(commands))
def test_a_command_line_is_accepted(page, arguments):
    assert _parser(arguments[0]).parse_args(arguments).command == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(
        r"\]\(((?:[\w./-]+\.(?:md|svg|json|py))?)(?:#([\w-]+))?\)", page.read_text()
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_manual_mentions_every_public_name():
    code = re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in PAGES), re.DOTALL)

    assert set(cm.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()


@pytest.mark.real
def test_the_start_page_runs_out_of_memory_and_then_overflows(tmp_path, monkeypatch):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    text = (ROOT / "docs/start.md").read_text()
    (tmp_path / "train.py").write_text(next(iter(programs(text).values())))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    limited, overflowing = (
        subprocess.run(
            [sys.executable, "-m", "cymempool", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        for _, arguments in commands(text)
        if "--limit" in arguments
    )

    assert (limited.returncode, limited.stdout.count("loss")) == (1, 2), limited.stderr
    assert "live data does not fit" in limited.stderr
    assert "activations" in (tmp_path / "memory.html").read_text()
    assert (overflowing.returncode, overflowing.stdout.count("loss")) == (0, 4), overflowing.stderr
    assert "RuntimeWarning: device 0 is full or at its limit" in overflowing.stderr


def test_figures_of_pytorchs_allocator_stand_beside_those_of_expandable_segments():
    tables = re.findall(r"(?m)^(\|.*)\n\|[-|]*-:\|", "".join(page.read_text() for page in PAGES))
    comparisons = [header for header in tables if "PyTorch" in header]

    assert comparisons
    assert [header for header in comparisons if "expandable" not in header.lower()] == []


def test_a_block_without_imports_continues_the_one_before():
    page = "text\n```python\nimport a\n```\n```sh\nls\n```\n```python\na.b\n```\n```python\nimport c\n```\n"

    assert programs(page) == {3: "\n\nimport a\n\n\n\n\n\na.b\n", 12: "\n" * 11 + "import c\n"}
