"""One thread's share of the stress: random operations on an allocator that others use too."""

import collections
import contextlib
import random
from typing import NamedTuple

import cymempool as cm
from tests.stress.checker import LARGEST_BLOCK
from tests.support import driver

MOST_LIVE = 24


class Block(NamedTuple):
    buffer: cm.Buffer | None  # None for a raw allocation
    ptr: int
    size: int
    byte: int
    stream: cm.Stream


class Shared:
    """What the workers have in common."""

    def __init__(self, allocator, large_share=0.04):
        self.allocator = allocator
        self.large_share = large_share
        self.streams = [cm.Stream(0), cm.Stream(0), cm.Stream.default(0)]
        self.handed_over = collections.deque()


class Worker:
    def __init__(self, shared, checker, seed, tolerated=(cm.OutOfMemoryError,)):
        self.shared = shared
        self.allocator = shared.allocator
        self.checker = checker
        self.random = random.Random(seed)
        self.tolerated = tolerated
        self.refusals = 0
        self.live = []

    def run(self, operations):
        foreign = driver.create_stream()
        with driver.context():
            self.own = self.persist(cm.Stream, 0)
            self.foreign = self.persist(cm.Stream.from_handle, foreign)
            self.per_thread = self.persist(cm.Stream.from_handle, driver.PER_THREAD)
            for _ in range(operations):
                try:
                    self.step()
                except self.tolerated:
                    self.refusals += 1
            while self.live:
                self.free(self.live.pop())
            while (block := self.take_handed_over()) is not None:
                self.free(block)
            self.checker.verify()
            self.persist(self.foreign.synchronize)
        driver.destroy_stream(foreign)

    def persist(self, function, *arguments):
        """A failed call changes nothing, so the next one must work."""
        try:
            return function(*arguments)
        except self.tolerated:
            return function(*arguments)

    def any_stream(self):
        return self.random.choice((self.own, self.own, self.foreign, self.per_thread, *self.shared.streams))

    def step(self):
        chance = self.random.random()
        if chance < 0.002:
            self.allocator.trim_to(self.random.choice((0, 16 << 20)))
        elif chance < 0.004:
            self.own = cm.Stream(0)
        elif chance < 0.006:
            self.use_short_lived_foreign_stream()
        elif chance < 0.02:
            driver.delay(self.any_stream(), 0.0002)
        elif chance < 0.07 and self.live:
            self.hand_over(self.live.pop())
        elif chance < 0.14 and (block := self.take_handed_over()) is not None:
            self.free(block)
        elif self.random.random() * MOST_LIVE >= len(self.live):
            self.live.append(self.allocate(self.any_stream()))
        else:
            self.free(self.live.pop(self.random.randrange(len(self.live))))

    def allocate(self, stream):
        large = self.random.random() < self.shared.large_share
        size = self.random.randint(1, LARGEST_BLOCK if large else 1 << self.random.randint(1, 16))
        alignment = 1 << self.random.randint(1, 16)
        if self.random.random() < 0.25:
            buffer, ptr = None, self.allocator.allocate_raw(size, stream, alignment=alignment)
        else:
            buffer = self.allocator.allocate(size, stream, alignment=alignment)
            ptr = buffer.ptr
        assert ptr and ptr % alignment == 0, f"{ptr:#x} is not aligned to {alignment}"
        block = Block(buffer, ptr, size, self.random.randint(1, 250), stream)
        self.checker.fill(ptr, size, block.byte, stream, pinned=self.allocator.device == cm.HOST)
        return block

    def free(self, block):
        """Check the block on its own stream or on another, and free it while that check may be queued."""
        reader = self.any_stream() if self.random.random() < 0.3 else block.stream
        if reader is not block.stream:
            self.persist(reader.wait, block.stream)
        self.checker.expect(block.ptr, block.size, block.byte, reader)
        target = None
        if reader is not block.stream and self.random.random() < 0.5:
            target = reader
        elif reader is not block.stream and block.buffer is None:
            self.persist(self.allocator.record_stream_raw, block.ptr, reader)
        elif reader is not block.stream:
            self.persist(block.buffer.record_stream, reader)
        if block.buffer is None:
            self.persist(self.allocator.deallocate_raw, block.ptr, target)
        else:
            self.persist(block.buffer.close, target)

    def hand_over(self, block):
        # The other two kinds of stream end with this thread.
        if block.stream is self.foreign or block.stream is self.per_thread:
            self.free(block)
        else:
            self.shared.handed_over.append(block)

    def take_handed_over(self):
        with contextlib.suppress(IndexError):
            return self.shared.handed_over.popleft()

    def use_short_lived_foreign_stream(self):
        """Free behind slow work, and destroy the stream, whose handle the next one is likely to get."""
        handle = driver.create_stream()
        try:
            stream = cm.Stream.from_handle(handle)
            driver.delay(stream, 0.0005)
            block = self.allocate(stream)
            self.checker.expect(block.ptr, block.size, block.byte, stream, finished_by=self.own)
            driver.wait(self.own, stream)
            if block.buffer is None:
                self.allocator.deallocate_raw(block.ptr)
            else:
                block.buffer.close()
        finally:
            driver.destroy_stream(handle)
