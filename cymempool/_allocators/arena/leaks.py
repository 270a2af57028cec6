"""Prints what a debug arena still has allocated when it is dropped, or at exit."""

from __future__ import annotations

import atexit
import sys
import weakref
from typing import TYPE_CHECKING

from cymempool._base.sizes import format_size

if TYPE_CHECKING:
    from cymempool._allocators.arena.arena import Arena

watched: weakref.WeakSet[Arena] = weakref.WeakSet()


def report(leaks: list[tuple[int, int, str | None]]) -> None:
    """Print one line for each call site, the largest first."""
    by_site: dict[str, list[int]] = {}
    for _, size, site in leaks:
        by_site.setdefault(site or "an unknown place", []).append(size)
    for site, sizes in sorted(by_site.items(), key=lambda item: -sum(item[1])):
        count = f"{len(sizes)} allocation{'s' * (len(sizes) > 1)}"
        print(f"cymempool: never freed: {format_size(sum(sizes))} in {count} from {site}", file=sys.stderr)


@atexit.register
def _report_at_exit() -> None:
    for arena in list(watched):
        report(arena.leaks())
