"""Runs the whole generator, and writes its files."""

from pathlib import Path

from codegen.emit_c import emit_header
from codegen.emit_cython import emit_pxd, emit_pyx
from codegen.errors import HeaderError
from codegen.locate import ADVICE, locate
from codegen.model import Bindings
from codegen.selection import read_header

MODULE = "cymempool._driver.cuda"
PYX = Path(*MODULE.split(".")).with_suffix(".pyx")
C_HEADER = PYX.with_name("cuda_table.h")


def generate(out: Path, header: Path | None = None) -> Bindings:
    """Write the module under `out`, from `header` or else the one that the search finds."""
    header, place = locate() if header is None else (header, "the command line")
    try:
        bindings = read_header(header)
    except HeaderError as error:
        raise HeaderError(f"cannot build from {header} (found through {place}): {error}; {ADVICE}") from None
    write_if_changed(out / C_HEADER, emit_header(bindings))
    write_if_changed(out / PYX.with_suffix(".pxd"), emit_pxd(bindings))
    write_if_changed(out / PYX, emit_pyx(bindings))
    return bindings


def write_if_changed(path: Path, text: str) -> bool:
    """Write a file unless it holds this text already: builds go by the time of its last change."""
    if path.is_file() and path.read_text(encoding="utf-8") == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return True
