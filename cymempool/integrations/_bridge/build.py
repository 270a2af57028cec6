"""Compiles a bridge against an installed library, once for each release of either."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

NEEDS = "The bridge needs a C++20 compiler, which CXX can name, and CUDA's headers"

_COMPILE_SECONDS = 300
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class BuildError(Exception):
    """Says why there is no bridge. Its `advice` is a sentence on how to get one."""

    def __init__(self, cause: str, advice: str = NEEDS) -> None:
        super().__init__(cause)
        self.advice = advice


class Recipe(NamedTuple):
    """How to build the bridge to one installation of a library."""

    title: str  # the library's name, as messages give it
    version: str
    identity: tuple[object, ...]  # what else sets a build apart; no folder, so that environments can share it
    sources: Path  # the folder of bridge.cpp and its headers
    flags: list[str]  # for the compiler, then the linker
    advice: str  # for a bridge that did not compile or load


def load(recipe: Recipe) -> ctypes.PyDLL:
    """Load a prepared or cached bridge, compiling it if there is none. Its library must be loaded."""
    with _as_build_error(recipe):
        name = _file_name(recipe)
        if bridge := _load_whole(_prepared_folder() / name):
            return bridge
        cache = _open_cache(recipe)
        if cache and (bridge := _load_cached(cache / name)):
            return bridge
        with _writable(cache) as folder:
            return _load_or_compile(recipe, folder / name, _load_cached, keep_log=folder == cache)


def prepare(recipe: Recipe) -> Path:
    """Keep the bridge in the Python environment, where each of its users finds it. Returns its path."""
    folder = _prepared_folder()
    with _as_build_error(recipe):
        library = folder / _file_name(recipe)
    if _load_whole(library):
        return library
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o755)  # whatever the umask
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        advice = "Run this as the user who installs the environment's packages"
        raise BuildError(f"cannot write to {folder}: {error.strerror}", advice) from None
    with _as_build_error(recipe):
        _load_or_compile(recipe, library, _load_whole, keep_log=True)
    return library


def command(recipe: Recipe) -> list[str]:
    """The call of the compiler, without its output."""
    common = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden")
    return [*_compiler(), *common, str(recipe.sources / "bridge.cpp"), *recipe.flags]


@contextlib.contextmanager
def _as_build_error(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(str(error), recipe.advice) from None


def _load_or_compile(
    recipe: Recipe, library: Path, load_built: Callable[[Path], ctypes.PyDLL | None], *, keep_log: bool
) -> ctypes.PyDLL:
    with _turn(library.with_suffix(".lock")):
        if bridge := load_built(library):  # Another rank may have had its turn first.
            return bridge
        _compile(recipe, library, keep_log=keep_log)
        return ctypes.PyDLL(str(library))


def _prepared_folder() -> Path:
    """Its owner is not checked: whoever can write beside the environment's packages can change those too."""
    return Path(sys.prefix, "lib", "cymempool")


def _open_cache(recipe: Recipe) -> Path | None:
    """The cache's folder, made if need be. None if it cannot be made, or cannot be trusted."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cymempool").absolute()
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        if not _others_can_write(cache):
            return cache
    except OSError:
        return None
    warnings.warn(
        f"other users can write to {cache}, so cymempool loads no code from it, and compiles its bridge to "
        f"{recipe.title} in every process. Make that folder writable by you alone, or set "
        "XDG_CACHE_HOME.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _others_can_write(path: Path) -> bool:
    """Root is not counted."""
    status = path.stat()
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _load_cached(library: Path) -> ctypes.PyDLL | None:
    """None if it is open to others, or not whole."""
    with contextlib.suppress(OSError):
        if not _others_can_write(library):
            return _load_whole(library)
    return None


def _load_whole(library: Path) -> ctypes.PyDLL | None:
    """None if it is missing or damaged. Loading half a library would kill the process."""
    with contextlib.suppress(OSError):
        contents = library.read_bytes()
        if hashlib.sha256(contents[:-_CHECKSUM_SIZE]).digest() == contents[-_CHECKSUM_SIZE:]:
            return ctypes.PyDLL(str(library))
    return None


def _compile(recipe: Recipe, library: Path, *, keep_log: bool) -> None:
    """Write the library whole or not at all. It ends in its checksum, which the loader ignores."""
    call = command(recipe)
    log = library.with_suffix(".log")
    heading = f"{shlex.join(call)}\n{_identify(call[0])}\n"
    if cause := _remembered_error(log, heading):
        raise _failure(recipe, call[0], f"{cause}; see {log}, and delete it to compile again")
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch, "bridge.so")
        call += ["-o", str(output)]
        try:
            result = subprocess.run(
                call, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise BuildError(f"{call[0]} took more than {_COMPILE_SECONDS} seconds") from None
        if result.returncode:
            cause = _first_error(result.stderr) or f"exit status {result.returncode}"
            if keep_log:
                log.write_text(heading + result.stdout + result.stderr, encoding="utf-8")
                cause += f"; see {log}"
            raise _failure(recipe, call[0], cause)
        with output.open("r+b") as file:
            file.write(hashlib.sha256(file.read()).digest())
        with contextlib.suppress(OSError):  # A file system may have no modes.
            output.chmod(0o755)  # whatever the umask, or `_load_cached` might refuse it
        output.replace(library)


def _identify(compiler: str) -> str:
    """Changes when the compiler is replaced or upgraded."""
    path = Path(shutil.which(compiler) or compiler).resolve()
    return f"{path}, modified at {path.stat().st_mtime_ns}"


def _first_error(output: str) -> str:
    return next((line for line in output.splitlines() if "error" in line), "")


def _remembered_error(log: Path, heading: str) -> str | None:
    """The error of an earlier run of the same command, if it would happen again.

    Only an error in the source would. A full disk, a killed compiler and a missing header are `fatal error`s.
    """
    with contextlib.suppress(OSError):
        text = log.read_text(encoding="utf-8", errors="replace")
        error = _first_error(text.removeprefix(heading))
        if text.startswith(heading) and re.search(r":\d+: error: ", error):
            return error
    return None


def _failure(recipe: Recipe, compiler: str, cause: str) -> BuildError:
    return BuildError(f"{compiler} failed against {recipe.title} {recipe.version}: {cause}", recipe.advice)


def _file_name(recipe: Recipe) -> str:
    facts = recipe.version, recipe.identity, platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(recipe.sources.iterdir()):
        if source.suffix in (".h", ".hpp", ".cpp"):
            digest.update(source.read_bytes())
    return f"{recipe.sources.name.lstrip('_')}-{digest.hexdigest()[:24]}.so"


@contextlib.contextmanager
def _writable(cache: Path | None) -> Iterator[Path]:
    """The cache or, where there is none that can be written, a folder for this process alone."""
    if cache and os.access(cache, os.W_OK):
        yield cache
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Ranks compile one at a time. On a file system with no locks they all do, which is only slower."""
    with path.open("a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX is not a valid command line: {error}") from None
    if chosen:
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]}, which was not found")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found")


def cuda_header_flags(cuda: str, packages_of_library: Path) -> list[str]:
    """For CUDA's wheels, then a toolkit, of a release such as "13.0". Of the wheels, few have crt/."""
    packages = [packages_of_library, *map(Path, filter(None, sys.path))]
    wheels = (f"nvidia/cu{cuda.partition('.')[0]}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc")
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), f"/usr/local/cuda-{cuda}")
    roots = [
        *(folder / wheel for folder in packages for wheel in wheels),
        Path(sys.prefix, "targets", f"{platform.machine()}-linux"),
        *map(Path, filter(None, toolkits)),
        *(folder / "triton/backends/nvidia" for folder in packages),
        Path("/usr/local/cuda"),
    ]
    return [f"-isystem{root}/include" for root in dict.fromkeys(roots) if (root / "include").is_dir()]
