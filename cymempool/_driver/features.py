"""What this build and this driver can do."""

from __future__ import annotations

from cymempool._base.errors import UnsupportedError
from cymempool._driver.cuda import HEADER_FEATURES, HEADER_VERSION, LOCATION_LAYOUT
from cymempool._driver.loader import driver_version, format_version

# Each feature: what it needs from the header, and the first CUDA release that has it.
_FEATURES = {
    "pinned-arena": ("CU_MEM_LOCATION_TYPE_HOST_NUMA", 12020),
    "pool-limit": ("CUmemPoolProps_maxSize", 12020),
    "numa-pool": ("CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED", 12090),
    "host-pool": ("CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED", 13000),
    "managed-pool": ("CU_MEM_ALLOCATION_TYPE_MANAGED", 13000),
    "pool-properties": ("CU_MEMPOOL_ATTR_MAX_POOL_SIZE", 13020),
}


class BuildInfo:
    """The `cuda.h` that this copy of cymempool was built from."""

    __slots__ = ()

    @property
    def cuda_version(self) -> int:
        """Its release, such as 13020 for CUDA 13.2."""
        return HEADER_VERSION

    @property
    def location_layout(self) -> str:
        """Whether its `CUmemLocation.id` is an "int" or sits in a "union"."""
        return LOCATION_LAYOUT

    @property
    def features(self) -> frozenset[str]:
        """The optional features that it has. The driver must have them too."""
        return frozenset(name for name, (needed, _) in _FEATURES.items() if HEADER_FEATURES[needed])

    def __repr__(self) -> str:
        return (
            f"BuildInfo(cuda_version={self.cuda_version}, location_layout={self.location_layout!r}, "
            f"features={sorted(self.features)})"
        )


build_info = BuildInfo()
"""The `cuda.h` that this copy of cymempool was built from.

`cuda_version` is its release, such as 13020 for CUDA 13.2, and `features` the names of the optional features
that it has. `location_layout` says whether its `CUmemLocation.id` is an "int" or sits in a "union".
"""


def usable_features() -> frozenset[str]:
    """The features that both the build and the driver have."""
    return frozenset(name for name in build_info.features if driver_version() >= _FEATURES[name][1])


def require(feature: str, what: str) -> None:
    """Raise `UnsupportedError`, saying that `what` needs it, unless build and driver have `feature`."""
    release = format_version(_FEATURES[feature][1])
    if feature not in build_info.features:
        raise UnsupportedError(
            f"{what} needs the header of CUDA {release} or later, and cymempool was built with that of "
            f"{format_version(HEADER_VERSION)}; rebuild it against a newer cuda.h"
        )
    if feature not in usable_features():
        raise UnsupportedError(
            f"{what} needs a driver for CUDA {release} or later, and this one is for "
            f"{format_version(driver_version())}"
        )
