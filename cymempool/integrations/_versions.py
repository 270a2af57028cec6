"""The oldest release of each library that can be taken over, and how to tell a release without importing it.

PyTorch is not here: a release that is too old for the bridge still has its plain hooks.
"""

import importlib.util
import os
import re
import sys
import warnings
from typing import NamedTuple

from cymempool._base.errors import UnsupportedError


class _Oldest(NamedTuple):
    title: str
    version: str


_OLDEST = {  # by package
    "cupy": _Oldest("CuPy", "13.0"),
    "cuda.core": _Oldest("cuda.core", "1.0"),
    "rmm": _Oldest("RMM", "25.02"),
}

# The files beside a package's __init__.py that may hold its version.
_VERSION_FILES = {
    "_version.py": r"""(?m)^__version__ = (?:version = )?['"]([^'"]+)['"]""",
    "VERSION": r"(\S+)",
}

_warned: set[str] = set()


def is_older(package: str, version: str) -> bool:
    """Whether the package is known to be older than that major and minor version."""
    found = release_of(_version_of(package))
    return bool(found) and found < release_of(version)


def is_supported(package: str) -> bool:
    """False for a release that is too old. One that does not state its version is taken to be supported."""
    return package not in _OLDEST or not is_older(package, _OLDEST[package].version)


def require_supported(package: str) -> None:
    """Raise if a library that was asked for by name is too old."""
    if not is_supported(package):
        raise UnsupportedError(f"cannot take over {_describe(package)}; upgrade it, or leave it out")


def warn_unsupported(package: str) -> None:
    """Say, once in a process, that a library is left with its own allocator."""
    if package not in _warned:
        warnings.warn(
            f"cymempool cannot take over {_describe(package)}. It keeps its own allocator, outside the "
            "pool and its limit; upgrade it, or name only the others in `libraries`.",
            RuntimeWarning,
            stacklevel=3,
        )
        _warned.add(package)


def _describe(package: str) -> str:
    title, oldest = _OLDEST[package]
    return f"{title} {_version_of(package)}: that needs {title} {oldest} or later"


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor version, or nothing if the text does not begin with them."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def _version_of(package: str) -> str:
    """Empty if unknown. A distribution's name varies with the CUDA release, so its metadata is not used."""
    if package in sys.modules:
        if version := getattr(sys.modules[package], "__version__", None):
            return str(version)
        origin = getattr(sys.modules[package], "__file__", None)  # Its import may still be under way.
    else:
        spec = importlib.util.find_spec(package)
        origin = spec.origin if spec else None
    for name, pattern in _VERSION_FILES.items():
        if origin and os.path.isfile(path := os.path.join(os.path.dirname(origin), name)):
            with open(path, encoding="utf-8") as file:
                if match := re.search(pattern, file.read()):
                    return match[1]
    return ""
