"""Lists, at exit, what debug arenas still have allocated."""

from __future__ import annotations

import atexit
import sys
import weakref
from typing import TYPE_CHECKING

from cymempool._base.sizes import format_size

if TYPE_CHECKING:
    from cymempool._allocators.arena.arena import Arena

_watched: weakref.WeakSet[Arena] = weakref.WeakSet()


def report_at_exit(arena: Arena) -> None:
    """Include `arena` in the report, if it is alive then."""
    _watched.add(arena)


@atexit.register
def _report() -> None:
    for arena in list(_watched):
        by_site: dict[str, list[int]] = {}
        for _, size, site in arena.leaks():
            by_site.setdefault(site or "an unknown place", []).append(size)
        for site, sizes in sorted(by_site.items(), key=lambda item: -sum(item[1])):
            print(
                f"cymempool: still allocated at exit: {format_size(sum(sizes))} in {len(sizes)} "
                f"allocation{'s' * (len(sizes) > 1)} from {site}",
                file=sys.stderr,
            )
