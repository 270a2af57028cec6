"""RMM on cymempool, and with it cuDF, cuML and the rest of RAPIDS."""

import ctypes
import functools
import warnings
from collections.abc import Callable

from cymempool._allocators.rmm_streams import RmmStreams
from cymempool.integrations._blocks import PointerMap
from cymempool.integrations._bridge.build import BuildError
from cymempool.integrations._rmm.build import OLDEST
from cymempool.integrations._rmm.resource import native_resources
from cymempool.integrations._versions import release_of, require_supported

__all__ = ["install"]

_MAX_DEVICES = 64  # As in _driver/device.pxd. Counting those that exist would start the driver.


def install() -> None:
    """Make cymempool RMM's memory resource on every device. Buffers that exist stay valid.

    From RMM 26.06 on, the first call compiles a small C++ bridge. If it cannot, it warns and uses RMM's
    slower callbacks, which older releases always get.
    """
    _prepare()()


def _prepare() -> Callable[[], None]:
    import rmm

    require_supported("rmm")
    resources = _resources()

    def commit() -> None:
        for device, resource in enumerate(resources):
            rmm.mr.set_per_device_resource(device, resource)

    return commit


@functools.cache
def _resources() -> list[object]:
    """They are never dropped: RMM's C++ buffers can point at them without holding them."""
    import rmm

    resources = _native_resources() if release_of(rmm.__version__) >= OLDEST else None
    if resources is None:
        resources = [rmm.mr.CallbackMemoryResource(*_callbacks(device)) for device in range(_MAX_DEVICES)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resources))  # not even while the interpreter exits
    return resources


def _native_resources() -> list[object] | None:
    import rmm

    try:
        return native_resources(rmm, _MAX_DEVICES)
    except BuildError as error:
        warnings.warn(
            f"cymempool cannot build its bridge to RMM ({error}), so it uses RMM's callback resource. That "
            f"is slower, and takes the GIL for each allocation and free. {error.advice}.",
            RuntimeWarning,
            stacklevel=5,
        )
        return None


def _callbacks(device: int) -> tuple[Callable[[int, object], int], Callable[[int, int, object], None]]:
    blocks, streams = PointerMap("rmm", device), RmmStreams()
    if streams.have_protocol:  # Then no Python code need run for an allocation.
        return blocks.allocate, blocks.deallocate
    return (
        lambda size, stream: blocks.allocate(size, streams.from_rmm(stream)),
        lambda ptr, size, stream: blocks.deallocate(ptr, size, streams.from_rmm(stream)),
    )
