"""Random work on an arena that makes spans, against a model of who may touch which bytes of which page."""

import collections
import contextlib
import random
from typing import NamedTuple

import pytest

import cymempool as cm
from cymempool._allocators.arena.shared_pages import Pins
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, eventually, needs_pinned_pages, reserved_after_trim
from tests.support.pages import GRANULE, page_at

FALLIBLE = ["cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuMemAddressReserve", "cuMemCreate"]


class Block(NamedTuple):
    ptr: int
    size: int
    byte: int
    parts: list  # ((page, offset of the granule in it), start, end)

    def marks(self):
        """Its ends, and the start of each granule between them."""
        edges = range(self.ptr - self.ptr % GRANULE + GRANULE, self.ptr + self.size, GRANULE)
        return [self.ptr, *edges, self.ptr + self.size - 1]


def overlap(parts, others):
    by_granule = collections.defaultdict(list)
    for granule, start, end in parts:
        by_granule[granule].append((start, end))
    return any(low < end and start < high for key, start, end in others for low, high in by_granule[key])


def parts_of(arena, ptr, size):
    parts, start = [], ptr - ptr % GRANULE
    while page_at(arena, start) is None:
        start -= GRANULE
    for granule in range(ptr - ptr % GRANULE, ptr + size, GRANULE):
        start = granule if page_at(arena, granule) else start
        key = page_at(arena, start), granule - start
        parts.append((key, max(ptr - granule, 0), min(ptr + size - granule, GRANULE)))
    return parts


class Model:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.largest = draw.choice([8, 24, 64]) * MiB
        self.arena = arena = cm.Arena(0, release_after=draw.choice([None, None, 0]))
        arena.wait_timeout = 0
        if draw.random() < 0.6:
            arena.allocate(draw.randint(1, 4) * self.largest).close()  # for pages of several granules
        if draw.random() < 0.6:
            arena.limit = draw.randint(3, 6) * self.largest
            arena.overflow = draw.choice([None, self.largest])
        self.streams = [cm.Stream(0) for _ in range(draw.randint(1, 3))]
        self.regions = [None, "spans"][: draw.randint(1, 2)]
        self.live = []  # (buffer, block)
        self.gates = {}  # stream: (gate, the blocks freed behind it)
        self.graphs = []  # (graph, its temporaries)
        self.pins = []  # (pins, address, page)
        steps = {self.allocate: 45, self.free: 40, self.toggle_gate: 4, self.trim: 2, self.sleep: 0.5}
        self.steps = steps | {self.capture: 1, self.pin: 1, self.fail: 3, self.check_contents: 1}

    def step(self):
        self.draw.choices(list(self.steps), self.steps.values())[0]()
        assert all(page_at(self.arena, address) == page for _, address, page in self.pins)

    def new_block(self, stream, busy):
        draw = self.draw
        size = draw.choice([draw.randint(1, 2 * MiB), draw.randint(1, self.largest // MiB) * MiB] * 2 + [0])
        size = size or draw.randint(1, self.largest)
        alignment, region = 1 << draw.choice([8, 8, 8, 9, 16, 20, 21, 22]), draw.choice(self.regions)
        with cm.region(region) if region else contextlib.nullcontext():
            buffer = self.arena.allocate(size, stream, alignment=alignment)
        block = Block(buffer.ptr, size, draw.randint(1, 255), parts_of(self.arena, buffer.ptr, size))
        assert block.ptr % alignment == 0
        assert not overlap(block.parts[:1], block.parts[1:])
        busy = busy + [each for _, each in self.live] + [each for _, used in self.graphs for each in used]
        assert not any(overlap(block.parts, other.parts) for other in busy)
        for mark in block.marks():
            driver.fill(mark, 1, block.byte, stream)
        return buffer, block

    def freed_behind_gates(self, but=None):
        return [block for stream, (_, freed) in self.gates.items() if stream is not but for block in freed]

    def allocate(self):
        stream = self.draw.choice(self.streams)
        if len(self.live) < 16:
            with contextlib.suppress(cm.OutOfMemoryError):
                self.live.append(self.new_block(stream, self.freed_behind_gates(but=stream)))

    def free(self):
        if len(self.live) > self.draw.randrange(12):
            buffer, block = self.live.pop(self.draw.randrange(len(self.live)))
            if buffer.stream in self.gates:  # The simulation aborts if this comes to unmapped addresses.
                for mark in block.marks():
                    driver.fill(mark, 1, 0, buffer.stream)
                self.gates[buffer.stream][1].append(block)
            buffer.close()

    def toggle_gate(self):
        stream = self.draw.choice(self.streams)
        if stream in self.gates:
            self.gates.pop(stream)[0].open()
        else:
            self.gates[stream] = driver.Gate(stream), []

    def finish_work(self):
        while self.gates:
            self.gates.popitem()[1][0].open()
        for stream in self.streams:
            driver.synchronize(stream)

    def trim(self):
        self.arena.trim_to(self.draw.choice([0, self.arena.stats().reserved * 7 // 8]))

    def sleep(self):
        self.finish_work()
        self.pins.clear()
        limit, self.arena.limit = self.arena.limit, None
        self.arena.sleep()
        self.free()
        self.check_contents()
        self.arena.wake()
        self.arena.limit = limit

    def capture(self):
        self.finish_work()
        stream, used, held = self.draw.choice(self.streams), [], []
        if self.graphs:
            graph, _ = self.graphs.pop()
            graph.launch(stream)
            driver.synchronize(stream)
            graph.destroy()
            return
        with driver.Capture(stream) as graph, contextlib.suppress(cm.OutOfMemoryError):
            for _ in range(6):
                held.append(self.new_block(stream, [block for _, block in held]))
                used.append(held[-1][1])
                if len(held) > 2:
                    held.pop(self.draw.randrange(3))[0].close()
        self.graphs.append((graph, used))

    def pin(self):
        if self.pins or not self.live or self.arena.stats().on_host:
            self.pins.clear()
            return
        for _, block in self.draw.choices(self.live, k=2):
            pins = Pins(self.arena, self.draw.choice(block.marks()), 1)
            self.pins.append((pins, pins.start, page_at(self.arena, pins.start)))

    def fail(self):
        fault = control.fail(self.draw.choice(FALLIBLE), "UNKNOWN", after=self.draw.randrange(4))
        with fault, contextlib.suppress(cm.CudaError):
            self.draw.choice([self.allocate, self.allocate, self.trim])()

    def check_contents(self):
        self.finish_work()
        for buffer, block in self.live:
            assert {driver.read(mark, 1, buffer.stream)[0] for mark in block.marks()} == {block.byte}

    def close(self):
        self.check_contents()
        self.live.clear(), self.pins.clear()
        while self.graphs:
            self.graphs.pop()[0].destroy()
        control.settle()
        self.steps.clear()


def run(seed, steps):
    model = Model(seed)
    for _ in range(steps):
        model.step()
    model.close()
    return model.arena


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:device 0 is full")
@pytest.mark.parametrize("seed", range(4))
def test_no_byte_has_two_users_and_no_mapping_is_left(seed):
    needs_pinned_pages()
    before = control.live()["mappings"]
    arena = run(seed, 500)

    assert eventually(lambda: reserved_after_trim(arena) == 0)
    assert control.live()["mappings"] == before
