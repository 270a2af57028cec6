"""`install`: every library at once.

Each library's module has a `_prepare`, which does all that can fail while changing nothing, and returns the
step that switches the library over. No step is taken until every one has been prepared.
"""

import importlib
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cymempool.integrations import _pools
from cymempool.integrations._imports import after_import, cancel
from cymempool.integrations._versions import is_supported, require_supported, warn_unsupported


class _Library(NamedTuple):
    integration: str  # our module
    package: str  # what shows that it is installed
    module: str | None  # whose import it waits for


_LIBRARIES = {
    "torch": _Library("torch", "torch", "torch"),
    "cupy": _Library("cupy", "cupy", "cupy"),
    "numba": _Library("numba", "numba_cuda", "numba.cuda"),
    "cuda.core": _Library("cuda_core", "cuda.core", "cuda.core"),
    "rmm": _Library("rmm", "rmm", "rmm"),
    "jax": _Library("jax", "jax", None),
}


class _Default(str):
    """Tells an allocator that was left out from one that was named."""


UNNAMED = _Default(_pools.ARENA)

_by_default: set[str] = set()  # the libraries that only CYMEMPOOL_INSTALL has asked for


def install(
    allocator: str = UNNAMED,
    *,
    limit: int | str | None = None,
    libraries: Iterable[str] | None = None,
    overflow: int | str | None = None,
    release_after: float | None = None,
) -> tuple[str, ...]:
    """Put PyTorch, CuPy, Numba, cuda.core and RMM on one pool for each device, and return their names.

    That is those that are installed, or those in `libraries`; one that has not been imported is taken over
    when it is. A device with no registered pool gets one at its first use, by a library or by our own
    contexts and tensors. `limit`, `overflow` and `release_after` are those of `Arena`. What is left out
    stays as an earlier call set it.

    `allocator` names the kind of pool, and is "cuda-arena" if it is left out. Besides the names of
    `create_allocator`, it takes "cuda-slabs", the default in a job of several ranks, and
    "cuda-default-pool", which JAX shares too.

    A library that is too old keeps its own allocator, with one warning. If it is in `libraries`, that is
    an `UnsupportedError`.

    It makes no driver call, and if it raises nothing has changed.
    """
    name = None if isinstance(allocator, _Default) else allocator
    if libraries is None:
        found = [each for each in _LIBRARIES if _is_installed(each) and _can_share(each, name)]
    else:
        found = _check_libraries(libraries)
    chosen = [each for each in found if is_supported(_LIBRARIES[each].package)]
    if "jax" in chosen:
        if (name or _pools.chosen_name()) not in (None, _pools.DEFAULT_POOL):
            raise ValueError(f"JAX can share no allocator but {_pools.DEFAULT_POOL!r}")
        name = _pools.DEFAULT_POOL
    commits = [_pools.prepare_settings(name, limit, overflow, release_after)]
    commits += [_prepare(_LIBRARIES[each], is_named=libraries is not None) for each in chosen]
    for each in found:
        if each not in chosen:
            warn_unsupported(_LIBRARIES[each].package)
    for commit in commits:
        commit()
    for each in _by_default.difference(chosen):
        cancel(_LIBRARIES[each].module or "")
    _by_default.clear()
    return tuple(chosen)


def install_as_default(settings: dict[str, Any]) -> None:
    """Install for CYMEMPOOL_INSTALL. The arguments of the program's own `install` then win over these."""
    _by_default.update(install(**settings))
    _pools.are_defaults = True


def _check_libraries(libraries: Iterable[str]) -> list[str]:
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    names = ["cuda.core" if name == "cuda_core" else name for name in names]
    for name in names:
        if name not in _LIBRARIES:
            raise ValueError(f"no library is named {name!r}; the names are {', '.join(_LIBRARIES)}")
        if not _is_installed(name):
            package = _LIBRARIES[name].package
            raise ModuleNotFoundError(f"cannot take over {name}: {package} is not installed", name=package)
        require_supported(_LIBRARIES[name].package)
    return [name for name in _LIBRARIES if name in names]


def _is_installed(name: str) -> bool:
    """A bare folder of that name, as beside a script, is not the library."""
    package = _LIBRARIES[name].package
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return False
    return spec is not None and spec.origin is not None


def _can_share(name: str, allocator: str | None) -> bool:
    if name == "jax":
        return (allocator or _pools.chosen_name()) == _pools.DEFAULT_POOL
    if name == "torch" and (spec := importlib.util.find_spec("torch")) and spec.origin:
        # A build for the CPU alone is left be. This file says which it is, with no import of PyTorch.
        return runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))["cuda"] is not None
    return True


def _prepare(library: _Library, is_named: bool) -> Callable[[], None]:
    def prepare_now() -> Callable[[], None]:
        integration = importlib.import_module(f"{__package__}.{library.integration}")
        commit: Callable[[], None] = integration._prepare()
        return commit

    def take_over_at_import() -> None:
        if is_named:  # Some releases tell their version only once they are imported.
            require_supported(library.package)
        if is_supported(library.package):
            prepare_now()()
        else:
            warn_unsupported(library.package)

    module = library.module
    if module is None or module in sys.modules:
        return prepare_now()
    return lambda: after_import(module, take_over_at_import)
