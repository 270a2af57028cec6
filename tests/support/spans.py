"""Work that makes an arena need spans."""

import contextlib
import random

import cymempool as cm
from tests.support import driver
from tests.support.memory import MiB


def churn(arena, stream, steps):
    """Sizes that never repeat, which need many spans under a limit of 128 MiB."""
    draw, live = random.Random(0), {}
    for _ in range(steps):
        with contextlib.suppress(cm.OutOfMemoryError):
            live[draw.randrange(6)] = None
            buffer = live[draw.randrange(6)] = arena.allocate(draw.randint(2 * MiB, 40 * MiB), stream)
            driver.fill(buffer.ptr + buffer.size - 1, 1, 1, stream)
