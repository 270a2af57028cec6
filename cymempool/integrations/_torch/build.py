"""How the bridge is built against an installation of PyTorch."""

from pathlib import Path
from typing import Any, NamedTuple

from cymempool.integrations._bridge.build import NEEDS, BuildError, Recipe, cuda_header_flags
from cymempool.integrations._versions import release_of

OLDEST, NEWEST = (2, 6), (2, 14)  # the releases of PyTorch that CI compiles the bridge against


class Target(NamedTuple):
    """An installation of PyTorch."""

    folder: Path
    version: str
    commit: str
    cuda: str
    cxx11_abi: bool


def target_of(torch: Any) -> Target:
    """Describe the imported PyTorch, which was built with CUDA."""
    return Target(
        Path(torch.__path__[0]),
        str(torch.__version__),
        torch.version.git_version,
        torch.version.cuda,
        torch.compiled_with_cxx11_abi(),
    )


def recipe_for(target: Target) -> Recipe:
    """It is a `BuildError` if the release is too old."""
    if release_of(target.version) < OLDEST:
        advice = "The bridge needs PyTorch {}.{} or later".format(*OLDEST)
        raise BuildError(f"PyTorch {target.version} is too old", advice)
    advice = NEEDS
    if release_of(target.version) > NEWEST:  # PyTorch's allocator changes in most releases.
        advice = "This cymempool knows PyTorch up to {}.{}; a later cymempool may know yours".format(*NEWEST)
    flags = [
        f"-D_GLIBCXX_USE_CXX11_ABI={target.cxx11_abi:d}",
        f"-isystem{target.folder / 'include'}",
        *cuda_header_flags(target.cuda, target.folder.parent),
        *(f"-L{target.folder / 'lib'}", "-ltorch_cuda", "-lc10_cuda", "-lc10"),
    ]
    return Recipe("PyTorch", target.version, target[2:], Path(__file__).parent, flags, advice)
