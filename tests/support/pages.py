"""Looks into an arena's page table, through its C structures."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_void_p

from tests.support import internals

GRANULE = 2 << 20
_page_at = internals.function("_allocators.arena.page_table", "page_at", c_void_p, c_void_p, c_size_t)


class State(ctypes.Structure):
    """The start of an arena's: a `Shrinker`, a `DeferredOp` and the page table."""

    _fields_ = [("shrinker", c_void_p * 6), ("retirement", c_void_p * 5), ("pages", c_void_p)]


class Backend(ctypes.Structure):
    _fields_ = [
        ("head", ctypes.c_byte * object.__basicsize__),
        ("before", c_void_p * 6),
        ("flags", c_int * 6),
        ("state", POINTER(State)),
    ]


def pages_of(arena):
    state = Backend.from_address(id(arena)).state.contents
    assert state.shrinker[4] == internals.address("_allocators.arena.shrink", "trim_arena"), "a new layout"
    return ctypes.addressof(state) + State.pages.offset


def page_at(arena, address):
    """What identifies the page that starts at an address, wherever else it is mapped, or None."""
    return _page_at(pages_of(arena), address)


def pages_under(arena, ptr, size):
    """The pages that hold these bytes, in an arena whose limit makes each of them one granule."""
    return [page_at(arena, address) for address in range(ptr - ptr % GRANULE, ptr + size, GRANULE)]
