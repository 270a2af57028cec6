"""How the bridge is built against an installation of RMM."""

import importlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from cymempool.integrations._bridge.build import NEEDS, BuildError, Recipe, cuda_header_flags
from cymempool.integrations._versions import release_of

OLDEST, NEWEST = (26, 6), (26, 10)  # the releases of RMM that CI builds and runs the bridge against


class Target(NamedTuple):
    """An installation of RMM."""

    library: Path  # librmm.so; a wheel and a conda package both have include/ beside its folder
    version: str
    commit: str
    cuda: str


def target_of(rmm: Any) -> Target:
    """Describe the imported RMM. It is a `BuildError` if the release is too old."""
    if release_of(rmm.__version__) < OLDEST:
        advice = "The bridge needs RMM {}.{:02} or later".format(*OLDEST)
        raise BuildError(f"RMM {rmm.__version__} is too old", advice)
    # RMM requires the cuda-bindings of its own major release of CUDA.
    cuda = "{}.{}".format(*release_of(importlib.import_module("cuda.bindings").__version__))
    return Target(_loaded_library(), rmm.__version__, rmm.__git_commit__, cuda)


def recipe_for(target: Target) -> Recipe:
    major = target.cuda.partition(".")[0]
    wheels = "cuda-toolkit[cudart,{}]=={}.*".format("nvcc" if major == "12" else "crt", major)
    advice = f"{NEEDS}: pip install '{wheels}'"
    if release_of(target.version) > NEWEST:
        advice = "This cymempool knows RMM up to {}.{:02}; a later cymempool may know yours".format(*NEWEST)
    prefix = target.library.parents[1]
    flags = [
        f"-isystem{prefix / 'include/rapids'}",  # RMM's own CCCL, which must win over a toolkit's
        f"-isystem{prefix / 'include'}",
        *cuda_header_flags(target.cuda, prefix.parent),
        str(target.library),
    ]
    # Builds of one release can differ in their CCCL, whose types the bridge shares with RMM.
    cccl = prefix / "include/rapids/cuda/std/__cccl/version.h"
    identity = target.commit, major, cccl.read_bytes() if os.access(cccl, os.R_OK) else b""
    return Recipe("RMM", target.version, identity, Path(__file__).parent, flags, advice)


def _loaded_library() -> Path:
    """A variable can make RMM prefer the system's library to its wheel's, so ask what it has loaded."""
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError as error:
        raise BuildError(str(error), "The bridge needs /proc to find librmm.so") from None
    for line in mappings.splitlines():
        if line.endswith("/librmm.so"):
            return Path(line[line.index("/") :])
    raise BuildError("this RMM has not loaded librmm.so", "The bridge needs RMM's wheels or conda packages")
