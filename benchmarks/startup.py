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
TIME_THE_IMPORT = "import time; t = time.perf_counter(); import cymempool; print(time.perf_counter() - t)"


def main() -> int:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    runs = [subprocess.check_output([sys.executable, "-c", TIME_THE_IMPORT]) for _ in range(21)]
    milliseconds = statistics.median(map(float, runs)) * 1000
    print(f"import: {milliseconds:.1f} ms (target {MOST_IMPORT_MS})")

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
