"""Run numba-cuda's own driver, array and IPC tests with and without our plug-in, and compare the outcomes.

    pip install numba-cuda pytest filecheck cffi
    python -m tools.numba_suite [--jobs N] [--logs FOLDER] [--timeout SECONDS] [MODULE ...]

It fails if the plug-in changes an outcome to anything but a pass, unless `EXPLAINED` lists that. The modules
are dealt among a few processes, since many that open a GPU at once slow each other down badly.
"""

import argparse
import collections
import fnmatch
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest

MODULES = ("cudadrv/test_*.py", "cudapy/test_*array*.py", "cudapy/test_ipc.py")
ONLY_IF_NAMED = "test_array_alignment"  # It compiles over 400 kernels, to read where their local arrays lie.
MANAGERS = {"own": "default", "ours": "cymempool.integrations.numba"}
UNFINISHED = "did not finish"
DEADLINE = "NUMBA_SUITE_DEADLINE"  # the variable that tells each pytest when to stop
GRACE_SECONDS = 10

# What a test that passes on Numba's manager may say on ours. docs/numba.md gives the reasons.
EXPLAINED = {
    "*: skipped: Deallocation specific to Numba memory management",
    "*: skipped: Ownership not relevant with external memmgr",
    "cudapy.test_ipc.*: failed: *UnsupportedError: the driver gives no IPC handle*",
}

Outcomes = dict[str, tuple[str, str]]  # by test: passed, failed or skipped, and the message


@pytest.fixture(scope="class")
def initialize_from_pytest_config(request: pytest.FixtureRequest) -> None:
    """Their tests ask for this, and their wheel leaves it out. So this file is also a pytest plug-in."""
    request.cls._dump_failed_filechecks = False


def pytest_configure() -> None:
    """numba-cuda 0.30 compiles no kernel without this alias, which NumPy 2.5 dropped."""
    vars(numpy).setdefault("row_stack", numpy.vstack)


def pytest_runtest_teardown(item: pytest.Item) -> None:
    """A process that had to be killed would leave no results."""
    if time.time() > float(os.environ[DEADLINE]):
        item.session.shouldstop = "out of time"


def find_modules(names: list[str]) -> list[Path]:
    spec = importlib.util.find_spec("numba_cuda")
    if spec is None or spec.origin is None:
        sys.exit("numba-cuda is not installed")
    folder = Path(spec.origin).parent / "numba" / "cuda" / "tests"
    paths = [path for pattern in MODULES for path in folder.glob(pattern)]
    found = [path for path in paths if (path.stem in names if names else path.stem != ONLY_IF_NAMED)]
    if unknown := set(names) - {path.stem for path in found}:
        sys.exit(f"no such module: {', '.join(sorted(unknown))}")
    return sorted(found, key=lambda path: -path.stat().st_size)  # so that the long ones are dealt apart


def run_group(paths: list[Path], manager: str, results: Path, timeout: float) -> Outcomes:
    """Run some modules in one process. Its log is left beside `results`."""
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-p", "tools.numba_suite", "-p", "no:cacheprovider", "-v"]
    command += ["--noconftest", "-c", os.devnull, "-o", "consider_namespace_packages=true", "--tb=short"]
    command += [f"--rootdir={paths[0].parents[2]}"]
    command += ["--assert=plain", "--durations=5", "--continue-on-collection-errors"]
    command += [f"--junitxml={results}", "--pyargs"]
    command += [f"numba.cuda.tests.{path.parent.name}.{path.stem}" for path in paths]
    variables = {"NUMBA_CUDA_MEMORY_MANAGER": MANAGERS[manager], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables[DEADLINE] = str(time.time() + timeout)
    with results.with_suffix(".log").open("w") as log:
        try:
            done = subprocess.run(
                command, env=os.environ | variables, stdout=log, stderr=log, timeout=timeout + GRACE_SECONDS
            )
            ending = f"exit status {done.returncode}" if done.returncode not in (0, 1) else None
        except subprocess.TimeoutExpired:
            ending = "out of time"
    outcomes = read_outcomes(results) if results.exists() else {}
    if ending or not outcomes:
        outcomes[f"{results.stem} {UNFINISHED}"] = "failed", ending or "no tests ran"
    return outcomes


def read_outcomes(results: Path) -> Outcomes:
    outcomes: Outcomes = {}
    for case in ElementTree.parse(results).iter("testcase"):
        name = f"{case.get('classname', '').rpartition('tests.')[2]}.{case.get('name')}"
        outcomes.setdefault(name, ("passed", ""))  # A test with subtests can be listed more than once.
        for tag, outcome in (("skipped", "skipped"), ("failure", "failed"), ("error", "failed")):
            if (detail := case.find(tag)) is not None:
                outcomes[name] = outcome, detail.get("message", "").partition("\n")[0]
    return outcomes


def compare(own: Outcomes, ours: Outcomes) -> bool:
    """Print the totals and each difference. True if all are explained, and something passed."""
    for label, outcomes in (("Numba's manager", own), ("cymempool", ours)):
        counts = collections.Counter(outcome for outcome, _ in outcomes.values())
        print(f"{label}: " + ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    is_good = any(outcome == "passed" for outcome, _ in ours.values())
    for name in sorted(own.keys() | ours.keys()):
        before, (after, message) = own.get(name, ("absent", ""))[0], ours.get(name, ("absent", ""))
        if before != after or name.endswith(UNFINISHED):
            line = f"{name}: {after}: {message}"
            is_explained = after == "passed" or any(fnmatch.fnmatchcase(line, each) for each in EXPLAINED)
            print(f"{'explained' if is_explained else 'UNEXPLAINED'} (was {before}) {line[:200]}")
            is_good &= is_explained
    return is_good


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "modules",
        nargs="*",
        metavar="MODULE",
        help=f"such as test_cuda_memory (default: all but {ONLY_IF_NAMED})",
    )
    parser.add_argument("--jobs", type=int, default=4, help="processes at a time (default: 4)")
    parser.add_argument("--logs", type=Path, help="where to keep each process's output")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as threads:
        logs = (args.logs or Path(scratch)).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        modules = find_modules(args.modules)
        count = min(len(modules), max(1, args.jobs // len(MANAGERS)))
        runs = []
        for group, manager in itertools.product(range(count), MANAGERS):
            results = logs / f"{manager}-{group}.xml"
            runs.append(
                (manager, threads.submit(run_group, modules[group::count], manager, results, args.timeout))
            )
        outcomes: dict[str, Outcomes] = {manager: {} for manager in MANAGERS}
        for manager, run in runs:
            outcomes[manager] |= run.result()
    return 0 if compare(outcomes["own"], outcomes["ours"]) else 1


if __name__ == "__main__":
    sys.exit(main())
