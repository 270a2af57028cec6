"""The heap checker, reached through the C structures."""

import ctypes
import signal
from ctypes import c_uint64

import pytest

import cymempool as cm
from tests.support import internals
from tests.support.processes import start_python


class Block(ctypes.Structure):
    _fields_ = [
        *[(name, c_uint64) for name in ("next", "address", "size", "before", "after", "link", "owner")],
        *[(name, ctypes.c_uint16) for name in ("bin", "epoch_high")],
    ]


def block_of(buffer):
    """A buffer's `Allocation` has the address, a word of bit fields, and the block."""
    words = list((c_uint64 * (cm.Buffer.__basicsize__ // 8)).from_address(id(buffer)))
    block = Block.from_address(words[words.index(buffer.ptr) + 2])
    assert (block.address, block.size) == (buffer.ptr, buffer.size), "a new layout"
    return block


@pytest.mark.skipif(not internals.has_assertions(), reason="needs CFLAGS=-DCYMEMPOOL_ASSERTIONS")
@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("pass", None),
        ("hole.address += 256", "neighbours touch"),
        ("hole.size *= 2", "a block is in its bin"),
        ("hole.owner = 0", "a free block knows its set"),
        ("hole.epoch_high = 1", "no block is newer than its list"),
        ("block_of(buffers[2]).owner = hole.owner", "neighbours in one set are merged"),
    ],
)
def test_the_heap_checker_names_the_rule_that_is_broken(damage, rule):
    process = start_python(f"""
        import resource
        from tests.allocators.arena.test_heap_checker import block_of
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        arena = cm.Arena(cm.HOST)
        buffers = [arena.allocate(1 << 20) for _ in range(4)]
        hole = block_of(buffers[1])
        buffers[1].close()
        {damage}
        for _ in range(100):
            arena.trim_to("1GiB")
    """)
    errors = process.communicate(timeout=60)[1]

    assert process.returncode == (-signal.SIGABRT if rule else 0), errors
    assert errors.partition("\n")[0] == (f"cymempool: assertion failed: {rule}" if rule else "")
