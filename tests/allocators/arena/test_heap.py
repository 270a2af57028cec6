"""The heap, against a model that knows only which bytes are live."""

import ctypes
import itertools

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import cymempool as cm
from tests.support.memory import GiB, KiB, MiB, reserved_after_trim
from tests.support.pages import pages_under

PAGE = 2 * MiB  # under a limit this small
LIMIT = 64 * MiB
SIZES = st.integers(1, 2 * KiB) | st.integers(1, MiB) | st.integers(MiB - 256, 9 * MiB)


def rounded(size, step=256):
    return -(-size // step) * step


class Heap(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.arena = cm.Arena(cm.HOST, limit=LIMIT)
        self.live = {}  # ptr -> (size, the byte at both ends)
        self.total = self.peak = 0

    def pinned(self):
        """The bytes in pages that hold a live byte."""
        pages = (pages_under(self.arena, ptr, size) for ptr, (size, _) in self.live.items())
        return len(set(itertools.chain(*pages))) * PAGE

    def note(self, ptr, size):
        self.total += 1
        self.live[ptr] = (size, self.total % 251)
        self.peak = max(self.peak, sum(size for size, _ in self.live.values()))
        for end in (ptr, ptr + size - 1):
            ctypes.memset(end, self.total % 251, 1)

    @rule(size=SIZES, alignment=st.sampled_from([1, 256, 256, 256, 4096, MiB, 8 * MiB]))
    def allocate(self, size, alignment):
        try:
            ptr = self.arena.allocate_raw(size, alignment=alignment)
        except cm.OutOfMemoryError:
            assert self.pinned() + rounded(size, PAGE) > LIMIT
        else:
            assert ptr % alignment == 0
            self.note(ptr, size)

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 1000))
    def free(self, index):
        ptr = list(self.live)[index % len(self.live)]
        size, byte = self.live.pop(ptr)
        assert ctypes.string_at(ptr, 1)[0] == ctypes.string_at(ptr + size - 1, 1)[0] == byte
        self.arena.deallocate_raw(ptr)

    @rule()
    def a_trim_leaves_only_the_pages_of_live_bytes(self):
        assert reserved_after_trim(self.arena) == self.pinned()

    @precondition(lambda self: len(self.live) > 1)
    @rule(index=st.integers(0, 1000))
    def a_gap_is_one_block_however_it_came_about(self, index):
        before, after = list(itertools.pairwise(sorted(self.live)))[index % (len(self.live) - 1)]
        start = before + rounded(self.live[before][0])
        if start == after or after // PAGE - (start - 1) // PAGE > 1:
            return
        self.arena.limit = self.pinned()
        self.note(self.arena.allocate_raw(after - start), after - start)
        self.arena.limit = LIMIT

    @invariant()
    def nothing_overlaps(self):
        for before, after in itertools.pairwise(sorted(self.live)):
            assert before + self.live[before][0] <= after

    @invariant()
    def the_counters_are_exact(self):
        stats = self.arena.stats()
        assert stats.used == sum(size for size, _ in self.live.values())
        assert (stats.peak_used, stats.live_count, stats.total_count) == (
            self.peak,
            len(self.live),
            self.total,
        )
        assert self.pinned() <= stats.reserved <= stats.peak_reserved <= LIMIT

    def teardown(self):
        while self.live:
            self.free(0)
        with self.arena.allocate(LIMIT):
            pass
        assert reserved_after_trim(self.arena) == 0
        self.arena = None


TestHeap = Heap.TestCase
TestHeap.settings = settings(
    max_examples=60,
    stateful_step_count=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_freed_neighbours_merge_in_any_order():
    for order in itertools.permutations(range(4)):
        arena = cm.Arena(cm.HOST)
        buffers = [arena.allocate(3 * MiB) for _ in range(5)]
        start = buffers[0].ptr
        for index in order:
            buffers[index].close()

        assert arena.allocate(12 * MiB).ptr == start


def test_alignment_wastes_nothing():
    arena = cm.Arena(cm.HOST)
    first, aligned = arena.allocate(256), arena.allocate(256, alignment=64 * KiB)
    between = [arena.allocate(256) for _ in range(255)]

    assert [buffer.ptr for buffer in between] == list(range(first.ptr + 256, aligned.ptr, 256))


def test_the_largest_alignment_maps_only_the_page_that_it_lands_on():
    arena = cm.Arena(cm.HOST)
    buffers = [arena.allocate(100, alignment=GiB) for _ in range(3)]

    assert [buffer.ptr % GiB for buffer in buffers] == [0, 0, 0]
    assert arena.stats().reserved == 3 * PAGE


def test_the_heap_goes_on_past_its_first_range_of_addresses():
    arena = cm.Arena(cm.HOST, limit=1 << 50)
    buffers = [arena.allocate(40 * GiB) for _ in range(8)]

    assert (
        min(after - before for before, after in itertools.pairwise(sorted(b.ptr for b in buffers)))
        >= 40 * GiB
    )
    assert arena.stats().reserved == 320 * GiB
