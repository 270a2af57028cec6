"""Run Python with a sanitizer's runtime loaded first: `python -m tools.sanitized address|thread ARGS`.

The interpreter is not instrumented itself, and the runtime cannot be loaded later along with a module.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig

RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
SETTINGS = {
    "PYTHONMALLOC": "malloc",  # Python's own allocator would hide a freed object from the sanitizer.
    # CPython keeps memory until exit. A size that cannot be had must fail as it does without a sanitizer.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1",
}


def run(sanitizer: str, arguments: list[str]) -> None:
    """Replace this process."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    # The runtime intercepts C++ exceptions, and looks for their library only once, as it starts.
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in (RUNTIMES[sanitizer], "libstdc++.so")
    ]
    preload = f"LD_PRELOAD={':'.join(libraries)}"
    # Older runtimes crash at start where the kernel randomises addresses widely.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    os.execvpe(fixed[0], [*fixed, "env", preload, sys.executable, *arguments], SETTINGS | os.environ)


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:])
