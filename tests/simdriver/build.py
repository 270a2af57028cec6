"""Compiles the simulated driver on demand, and keeps the result under build/."""

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

from codegen.locate import find_header

SOURCES = Path(__file__).resolve().parent / "src"
CACHE = SOURCES.parents[2] / "build" / "simdriver"
LIBRARY = "libcuda.so.1"

_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-pthread", "-fno-exceptions", "-Wall", "-Wextra")


class BuildError(Exception):
    """The compiler is missing, or refused the sources."""


def build(driver_version: int | None = None) -> Path:
    """Return a folder that holds the simulated driver of that version, building it if need be.

    The default is the header's version, or 13.0 if that is newer, so that every feature is there.
    """
    header = find_header()
    declarations = header.read_text(errors="replace")
    if driver_version is None:
        driver_version = max(int(re.findall(r"#define CUDA_VERSION (\d+)", declarations)[0]), 13000)
    compiler = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_FLAGS,
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    digest = hashlib.sha256(repr((compiler, declarations)).encode())
    for source in [Path(__file__), *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    work = CACHE / digest.hexdigest()[:16]
    folder = work / str(driver_version)
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(work / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (work / "driver.o").exists():
                _compile(compiler, header, declarations, work)
            if not (folder / LIBRARY).exists():
                _link(compiler, driver_version, work / "driver.o", folder)
    return folder


def exports() -> dict[str, int]:
    """Map each driver symbol to the first driver version that has it."""
    return {symbol: int(since) for symbol, since in _rows("exports.txt")}


def _rows(name: str) -> list[tuple[str, str]]:
    return re.findall(r"^(\w+) (\d+)$", (SOURCES / name).read_text(), re.MULTILINE)


def _compile(compiler: list[str], header: Path, declarations: str, work: Path) -> None:
    errors = re.findall(r"^\s*(CUDA_(?:SUCCESS|ERROR_\w+))\s*=\s*(\d+)", declarations, re.MULTILINE)
    lists = {"errors": errors, "exports": _rows("exports.txt"), "unsimulated": _rows("unsimulated.txt")}
    for name, rows in lists.items():
        (work / f"{name}.inc").write_text("".join(f'ROW("{text}", {number})\n' for text, number in rows))
    # As one unit, the standard library's templates are compiled once.
    unit = work / "driver.cpp"
    unit.write_text("".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp"))))
    includes = ["-I", str(SOURCES), "-I", str(work), "-I", str(header.parent)]
    _produce(work / "driver.o", [*compiler, *includes, "-fno-semantic-interposition", "-c", str(unit)])


def _link(compiler: list[str], driver_version: int, objects: Path, folder: Path) -> None:
    version, script = folder / "version.cpp", folder / "symbols.map"
    version.write_text(f"namespace sim {{ extern const int driver_version = {driver_version}; }}\n")
    symbols = "".join(f"{symbol}; " for symbol, since in exports().items() if since <= driver_version)
    script.write_text(f"{{ global: sim[A-Z]*; {symbols} local: *; }};\n")
    options = ["-shared", f"-Wl,-soname,{LIBRARY},-z,nodelete", "-Xlinker", f"--version-script={script}"]
    _produce(folder / LIBRARY, [*compiler, *options, str(version), str(objects), "-ldl"])


def _produce(target: Path, command: list[str]) -> None:
    partial = target.with_name("partial")
    # A sanitizer that is preloaded for the tests has no business in the compiler.
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        subprocess.run([*command, "-o", str(partial)], env=variables, stdout=2, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"cannot build the simulated driver with {command[0]}: {error}") from error
    partial.replace(target)
