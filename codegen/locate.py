"""Finds the `cuda.h` to build from."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from codegen.errors import HeaderError

OVERRIDE = "CYMEMPOOL_CUDA_INCLUDE"
ADVICE = f"set {OVERRIDE} to a folder that holds the cuda.h of CUDA 12.0 or later"

_WHEEL_HEADERS = ("nvidia/cu[0-9]*/include/cuda.h", "nvidia/cuda_runtime/include/cuda.h")


def find_header() -> Path:
    """Return the path of the `cuda.h` that a build uses, or raise `HeaderError`."""
    return locate()[0]


def locate() -> tuple[Path, str]:
    """Return the first `cuda.h` in the search order, and the place that gave it."""
    searched = []
    for place, header in _candidates():
        if header is not None and header.is_file():
            return header.resolve(), place
        searched.append(f"{place} (no {header})" if header else f"{place} (nothing)")
    raise HeaderError(f"cannot find cuda.h; looked in {', '.join(searched)}; {ADVICE}")


def _candidates() -> Iterator[tuple[str, Path | None]]:
    override = _under(os.environ.get(OVERRIDE), "cuda.h")
    yield OVERRIDE, override
    if override is not None:
        return  # Who names a header does not want a build from another.
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        yield variable, _under(os.environ.get(variable), "include/cuda.h")
    yield "cuda.pathfinder", _under(find_nvidia_header_directory("cudart"), "cuda.h")
    # pip puts build requirements on sys.path only, where pathfinder does not look.
    wheels = (path for entry in sys.path for pattern in _WHEEL_HEADERS for path in Path(entry).glob(pattern))
    yield "the nvidia-cuda-runtime wheel on sys.path", next(wheels, None)


def _under(folder: str | None, relative: str) -> Path | None:
    return Path(folder, relative) if folder else None
