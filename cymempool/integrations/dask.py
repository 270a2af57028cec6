"""cymempool in every worker of a Dask cluster."""

from collections.abc import Iterable
from typing import Any

from distributed import Client, WorkerPlugin

from cymempool._base.constants import HOST
from cymempool._base.sizes import parse_size
from cymempool._core.usage import Stats
from cymempool._driver.device import device_count
from cymempool._execution.registry import get_device_pool
from cymempool.integrations import _install, _pools

__all__ = ["PoolPlugin", "install", "stats"]


class PoolPlugin(WorkerPlugin):
    """Calls `cymempool.install` with these arguments in each worker, and makes the pool of `device` there.

    `limit` is each worker's own. With `device=None` a device gets its pool when a library first uses it.
    """

    name = "cymempool"
    """What Dask knows the plug-in by, so that a later one replaces it."""

    def __init__(
        self,
        allocator: str = _install.UNNAMED,
        *,
        limit: int | str | None = None,
        libraries: Iterable[str] | None = None,
        device: int | None = 0,
    ) -> None:
        if limit is not None:
            parse_size(limit, lambda: 0)  # now, since a cluster with no workers yet would accept anything
        self._allocator = allocator
        self._limit = limit
        self._libraries = libraries if libraries is None or isinstance(libraries, str) else tuple(libraries)
        self._device = device

    def setup(self, worker: Any) -> None:
        """Dask calls this in each worker, those that join or restart later included."""
        _install.install(self._allocator, limit=self._limit, libraries=self._libraries)
        if self._device is not None:
            _pools.pool_for(self._device)


def install(
    client: Client,
    allocator: str = _install.UNNAMED,
    *,
    limit: int | str | None = None,
    libraries: Iterable[str] | None = None,
    device: int | None = 0,
) -> None:
    """Register a `PoolPlugin` with the client's cluster, in place of any earlier one.

    What a worker raises is raised here, and the earlier one then stays.
    """
    if client.asynchronous:
        raise TypeError("the client is asynchronous; use `await client.register_plugin(PoolPlugin(...))`")
    plugin = PoolPlugin(allocator, limit=limit, libraries=libraries, device=device)
    client.run(plugin.setup, None)  # First, as the scheduler keeps even a plug-in that every worker refuses.
    client.register_plugin(plugin)


def stats(client: Client) -> dict[str, dict[int, Stats]]:
    """The statistics of the registered pools, by worker address and then by device."""
    found: dict[str, dict[int, Stats]] = client.run(_local_stats)
    return found


def _local_stats() -> dict[int, Stats]:
    pools = {device: get_device_pool(device) for device in range(HOST, device_count())}
    return {device: pool.stats() for device, pool in pools.items() if pool is not None}
