"""Fail unless `cymempool` is the installed package, built from the header that this environment is for.

`python -m tools.check_build WHEEL`, where WHEEL is the installed NVIDIA runtime wheel that holds the header.
Without this a matrix could test one header many times over.
"""

import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import cymempool as cm

FIRST_UNION = 13020


def check(wheel: str) -> None:
    """Exit with a message if the build is another."""
    if not Path(cm.__file__).resolve().is_relative_to(Path(sysconfig.get_path("platlib")).resolve()):
        sys.exit(f"cymempool comes from {cm.__file__}, not from this environment")
    major, minor = map(int, version(wheel).split(".")[:2])
    release = major * 1000 + minor * 10
    expected = (release, "union" if release >= FIRST_UNION else "int")
    built = (cm.build_info.cuda_version, cm.build_info.location_layout)
    if built != expected:
        sys.exit(f"cymempool was built from the header {built}, but {wheel} holds {expected}")
    print(f"cymempool was built from the header of CUDA {major}.{minor}")


if __name__ == "__main__":
    check(sys.argv[1])
