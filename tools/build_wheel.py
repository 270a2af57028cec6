"""Builds the sdist, and from it a manylinux wheel for this Python: `tox -e wheel`.

A wheel runs on no older glibc than it was linked against, so micromamba fetches conda-forge's compiler and
its copy of an old glibc. That needs no container.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GLIBC, GCC = "2.28", "14"  # as in PyPA's manylinux_2_28 image
MACHINE = platform.machine()
PLATFORM = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"


def run(*command: str | Path, **variables: str) -> None:
    if status := subprocess.run(command, env=os.environ | variables).returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed with status {status}")


def fetch_tools(prefix: Path) -> None:
    subdir = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
    packages = (f"gcc_impl_{subdir}={GCC}", f"sysroot_{subdir}={GLIBC}", "patchelf")
    run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge", *packages)


def build(tools: Path, folder: Path) -> None:
    compiler = shlex.quote(str(tools / f"{MACHINE}-conda-linux-gnu-gcc"))
    # Debian's Python keeps a part of pyconfig.h in /usr/include, which this compiler does not search.
    flags = f"-idirafter /usr/include {os.environ.get('CPPFLAGS', '')}"
    variables = {"CC": compiler, "LDSHARED": f"{compiler} -shared", "CPPFLAGS": flags}
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, **variables)


def remove_search_paths(tools: Path, wheel: Path, scratch: Path) -> None:
    """The compiler makes each module look for libraries in a temporary folder, which anyone could remake."""
    run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch, wheel)
    (contents,) = scratch.iterdir()
    run(tools / "patchelf", "--remove-rpath", *contents.rglob("*.so"))
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", wheel.parent, contents)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the sdist and a manylinux wheel for this Python.")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for them (default: dist)")
    out = parser.parse_args().out
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not on PATH, and is needed to fetch a compiler for an old glibc")
    with tempfile.TemporaryDirectory() as scratch:
        tools, built = Path(scratch, "tools/bin"), Path(scratch, "built")
        fetch_tools(tools.parent)
        build(tools, built)
        (wheel,), (sdist,) = built.glob("*.whl"), built.glob("*.tar.gz")
        remove_search_paths(tools, wheel, Path(scratch, "unpacked"))
        repair = ("repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", out, wheel)
        run(sys.executable, "-m", "auditwheel", *repair, PATH=f"{tools}{os.pathsep}{os.environ['PATH']}")
        shutil.copy(sdist, out)


if __name__ == "__main__":
    main()
