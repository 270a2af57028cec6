"""`usage`: who holds each device's memory now."""

from dataclasses import dataclass

from cymempool._allocators.arena.arena import Arena
from cymempool._core.usage import Stats, holdings
from cymempool._execution.registry import registered_pools


@dataclass(frozen=True)
class Usage:
    """One device's pool: its `stats`, and its live bytes by name in `libraries` and in `regions`."""

    stats: Stats
    libraries: dict[str, int]
    regions: dict[str, int]


def usage() -> dict[int, Usage]:
    """Return the `Usage` of each device that has a registered pool. It starts no driver.

    Each has the pool's `stats`, and its live bytes by name in the dicts `libraries` and `regions`.

    A library is listed once it has allocated on the device. Blocks of our own contexts and tensors belong
    to no library. A region is listed while it has live bytes, asleep or not; only an `Arena` has regions.
    """
    held = holdings()
    return {
        device: Usage(
            pool.stats(),
            {name: used for name, (used, _) in held.get(device, {}).items()},
            pool._live_by_region() if isinstance(pool, Arena) else {},
        )
        for device, pool in registered_pools().items()
    }
