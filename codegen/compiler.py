"""Runs the build's own C compiler, so that conditionals and renames resolve as they will in the build."""

import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from codegen.errors import HeaderError

# pycparser cannot read the C library's headers, and cuda.h wants only these names from them.
STANDARD_TYPES = ("size_t", *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64, "ptr")))
_STANDARD_HEADERS = ("stdlib.h", "stddef.h", "stdint.h")

_DEFINE = re.compile(r"^#define (\w+) (.*)$", re.MULTILINE)


def preprocess(header: Path) -> tuple[str, dict[str, str]]:
    """Return the header as plain C, and its object-like macros."""
    with tempfile.TemporaryDirectory() as stubs:
        for name in _STANDARD_HEADERS:
            Path(stubs, name).touch()
        arguments = ("-E", "-nostdinc", "-I", stubs, "-D__attribute__(x)=", "-xc", str(header))
        return _run(*arguments), dict(_DEFINE.findall(_run("-dM", *arguments)))


def expand(header: Path, names: list[str]) -> list[str]:
    """Return what the header's macros turn each name into."""
    text = _run("-E", "-P", "-imacros", str(header), "-xc", "-", source=" ".join(names))
    return text.split()[-len(names):]


def check(header: Path, source: str) -> None:
    """Compile `source` after the header, for the sake of its static assertions."""
    _run("-fsyntax-only", "-include", "stddef.h", "-include", str(header), "-xc", "-", source=source)


def _run(*arguments: str, source: str = "") -> str:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    try:
        done = subprocess.run(
            [*compiler, *arguments], input=source, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise HeaderError(f"the C compiler does not run ({error}); install one or set CC") from None
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error:" in line]
        reason = re.sub(r"^<stdin>.*?error: ", "", errors[0]) if errors else done.stderr.strip()
        raise HeaderError(f"the C compiler rejects it ({reason})")
    return done.stdout
