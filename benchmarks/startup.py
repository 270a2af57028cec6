"""How long `import cymempool` takes, and a clean build on two cores.

    python benchmarks/startup.py

Exits with status 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_IMPORT_MS = 30
MOST_BUILD_SECONDS = 180


def milliseconds_for(statement: str) -> float:
    """The median over fresh interpreters. With -P, unbuilt source in this folder cannot hide the package."""
    program = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return 1000 * statistics.median(
        float(subprocess.check_output([sys.executable, "-P", "-c", program])) for _ in range(21)
    )


def main() -> int:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    milliseconds = milliseconds_for("import cymempool")
    print(f"import: {milliseconds:.1f} ms (target {MOST_IMPORT_MS})")
    print(f"import, and the first use of Arena: {milliseconds_for('from cymempool import Arena'):.1f} ms")

    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder]
        began = time.perf_counter()
        subprocess.run(
            build, cwd=Path(__file__).parents[1], env=os.environ | {"CCACHE_DISABLE": "1"}, check=True
        )
        seconds = time.perf_counter() - began
    print(f"clean build: {seconds:.0f} s (target {MOST_BUILD_SECONDS})")
    return milliseconds > MOST_IMPORT_MS or seconds > MOST_BUILD_SECONDS


if __name__ == "__main__":
    sys.exit(main())
