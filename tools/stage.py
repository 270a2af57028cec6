"""Copy the checkout, without the package's source, into a new folder: `python tools/stage.py FOLDER`.

Python puts the current folder first on its path. From the copy, tests and their subprocesses can import
`tests` and `codegen`, but the only `cymempool` is the installed one.
"""

import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("benchmarks", "codegen", "docs", "examples", "tests", "tools")
FILES = ("README.md", "pyproject.toml")


def stage(destination: Path) -> None:
    """Fill `destination`, which holds none of these yet."""
    for folder in FOLDERS:
        if (ROOT / folder).is_dir():
            shutil.copytree(ROOT / folder, destination / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in FILES:
        shutil.copy(ROOT / file, destination)


if __name__ == "__main__":
    stage(Path(sys.argv[1]))
