"""Work that makes an arena need spans."""

import contextlib
import itertools
import random
import weakref
from typing import NamedTuple

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, fill
from tests.support.pages import pages_under

HOLE = 2 * MiB
SPAN = 3 * HOLE


def with_holes(arena, stream=None):
    """Return the live buffers, each full of 1, and the addresses of the three holes before them."""
    buffers = [arena.allocate(HOLE, stream) for _ in range(6)]
    holes = [buffer.ptr for buffer in buffers[::2]]
    del buffers[::2]
    for buffer in buffers if arena.device != cm.HOST else ():
        fill(buffer, 1)
    return buffers, holes


def samples(buffer):
    """The values of one byte in each granule."""
    return {
        driver.read(buffer.ptr + offset, 1, buffer.stream)[0] for offset in range(0, buffer.size, 2 * MiB)
    }


def are_intact(buffers):
    return all(samples(buffer) == {1} for buffer in buffers)


def make_idle(arena, stream):
    """Hand what a stream has freed to the idle set, and give no page back."""
    stream.synchronize()
    arena.trim_to(arena.stats().reserved)


def churn(arena, stream, steps):
    """Sizes that never repeat, which need many spans under a limit of 128 MiB."""
    draw, live = random.Random(0), {}
    for _ in range(steps):
        with contextlib.suppress(cm.OutOfMemoryError):
            live[draw.randrange(6)] = None
            buffer = live[draw.randrange(6)] = arena.allocate(draw.randint(2 * MiB, 40 * MiB), stream)
            driver.fill(buffer.ptr + buffer.size - 1, 1, 1, stream)


class Made(NamedTuple):
    ptr: int
    size: int
    pages: list


class Board:
    """An arena at its limit, in which a test chooses the holes. Each new choice of them needs a new span."""

    def __init__(self, count, hole=HOLE, *, arena=None, stream=None):
        self.arena = arena = cm.Arena(cm.HOST) if arena is None else arena
        self.hole, self.stream = hole, stream
        arena.limit, arena.wait_timeout = arena.stats().reserved + count * (hole + HOLE), 0
        blocks = [arena.allocate(size, stream) for size in (hole, HOLE) * count]
        self.walls = blocks[1::2]
        self.plugs = {block.ptr: block for block in blocks[::2]}
        self.places = list(self.plugs)

    def choices(self, pieces=2):
        return itertools.combinations(self.places, pieces)

    def unplug(self, places):
        for place in places:
            self.plugs.pop(place).close()

    def plug(self, count):
        for _ in range(count):
            block = self.arena.allocate(self.hole, self.stream)
            self.plugs[block.ptr] = block

    def use_span(self, places):
        """Allocate and free a block on these holes. They are filled again, so that no page is idle."""
        self.unplug(places)
        with self.arena.allocate(len(places) * self.hole, self.stream) as buffer:
            made = self.note(buffer.ptr, buffer.size)
        self.plug(len(places))
        return made

    def use_spans(self, choices, count):
        return [self.use_span(next(choices)) for _ in range(count)]

    def note(self, ptr, size):
        return Made(ptr, size, pages_under(self.arena, ptr, size))

    def has(self, made):
        """Whether a span is still there. Its address would not tell, as a later span may get it."""
        return self.note(made.ptr, made.size) == made


def device_board():
    """It has holes for 276 spans of two pieces."""
    return Board(24, arena=cm.Arena(0), stream=cm.Stream(0))


def pin_before_unmap(arena, ptr, size):
    """Try to pin these bytes as the next cuMemUnmap begins. The list then has the pins, or "refused"."""
    outcomes, weakly = [], weakref.ref(arena)  # The callback is kept for good.

    def pin():
        try:
            outcomes.append(Pins(weakly(), ptr, size))
        except cm.Error:
            outcomes.append("refused")

    control.before("cuMemUnmap", pin)
    return outcomes
