"""Short runs of the stress program. tox runs it under the sanitizers too."""

import subprocess
import sys

import pytest

from tests.support.memory import needs_pinned_pages
from tests.support.processes import ROOT


def stress(*arguments):
    command = [sys.executable, "-m", "tests.stress", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["arena", "slabs", "pinned", "pool"])
def test_no_byte_is_wrong(allocator):
    if allocator == "pinned":
        needs_pinned_pages()
    assert "none wrong" in stress("--allocator", allocator, "--operations", "10000")


@pytest.mark.gpu
def test_no_byte_is_wrong_in_spans():
    assert "none wrong" in stress("--large", "--threads", "4", "--operations", "3000")


@pytest.mark.gpu
def test_no_guard_is_touched():
    assert "no guard touched" in stress("--debug", "--operations", "5000")


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("allocator", "calls"),
    [
        (
            "arena",
            {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuEventRecord", "cuEventQuery"},
        ),
        ("slabs", {"cuMemAllocFromPoolAsync", "cuStreamSynchronize", "cuMemFreeAsync"}),
        ("pool", {"cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuStreamIsCapturing"}),
    ],
)
def test_any_one_driver_call_can_fail(allocator, calls):
    assert calls <= set(stress("--faults", "--allocator", allocator, "--operations", "60").split())
