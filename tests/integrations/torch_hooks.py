"""Calls the hooks as PyTorch does: through function pointers, with the GIL released."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

import cymempool as cm
from cymempool.integrations._torch import hooks, plain
from cymempool.integrations._torch.streams import add_external_stream
from tests.support import driver, internals

OK, OUT_OF_MEMORY, FAILED, NOT_OURS = range(4)


class Stream(ctypes.Structure):
    _fields_ = [("handle", c_void_p), ("device", c_int), ("lasts", c_int)]


class Amount(ctypes.Structure):
    _fields_ = [(name, c_int64) for name in ("count", "bytes", "requested")]


class Tally(ctypes.Structure):
    _fields_ = [(name, Amount) for name in ("current", "peak", "added", "removed")]


class Stats(ctypes.Structure):
    _fields_ = [(name, Tally) for name in ("allocated", "active", "reserved")] + [
        (name, c_int64) for name in ("idle", "retries")
    ]


class Block(ctypes.Structure):
    _fields_ = [(name, c_size_t) for name in ("address", "size", "requested", "stream")] + [
        (name, c_int) for name in ("device", "kind")
    ]


TENSOR, SEGMENT, PENDING, PAGE = range(4)
_List = CFUNCTYPE(c_size_t, c_int, POINTER(Block), c_size_t)
Collect = CFUNCTYPE(c_int)
_Allocate = CFUNCTYPE(c_int, c_size_t, POINTER(Stream), POINTER(c_void_p), c_char_p)


class Table(ctypes.Structure):
    _fields_ = [
        ("allocate", _Allocate),
        ("deallocate", CFUNCTYPE(c_int, c_void_p, POINTER(c_int), POINTER(c_size_t))),
        ("record_stream", CFUNCTYPE(c_int, c_void_p, POINTER(Stream), c_char_p)),
        ("empty_cache", CFUNCTYPE(None)),
        ("largest_block", CFUNCTYPE(c_size_t, c_int)),
        ("read_stats", CFUNCTYPE(None, c_int, POINTER(Stats))),
        ("poll_frees", CFUNCTYPE(None, c_int)),
        ("reset_peaks", CFUNCTYPE(None, c_int)),
        ("reset_totals", CFUNCTYPE(None, c_int)),
        ("get_fraction", CFUNCTYPE(c_double, c_int)),
        ("set_fraction", CFUNCTYPE(c_int, c_double, c_int, c_char_p)),
        ("grant_access", CFUNCTYPE(c_int, c_int, c_int, c_char_p)),
        ("set_stream_lister", CFUNCTYPE(None, c_void_p)),
        ("add_stream", CFUNCTYPE(c_int, POINTER(Stream))),
        ("begin_capture", CFUNCTYPE(None, POINTER(Stream))),
        ("end_capture", CFUNCTYPE(None, POINTER(Stream))),
        ("allocate_segment", _Allocate),
        ("free_segment", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("note_graph", CFUNCTYPE(c_int, POINTER(c_void_p), POINTER(Stream), c_char_p)),
        ("forget_graphs", CFUNCTYPE(None, c_void_p)),
        ("count_private", CFUNCTYPE(None, c_int, POINTER(Amount), POINTER(Amount), c_int64)),
        ("collect_later", CFUNCTYPE(None, c_int, Collect)),
        ("find", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(Block))),
        ("list_blocks", _List),
        ("list_pages", _List),
        ("bar_overflow", CFUNCTYPE(None, c_int)),
        ("drop_gil", CFUNCTYPE(c_void_p)),
        ("retake_gil", CFUNCTYPE(None, c_void_p)),
    ]


table = Table.from_address(hooks.table_address())
DEFAULT = Stream(None, 0, True)


class HookError(Exception):
    pass


class OutOfMemory(HookError):
    pass


def call(hook, *arguments):
    error = ctypes.create_string_buffer(1024)
    code = hook(*arguments, error)
    if code in (OUT_OF_MEMORY, FAILED):
        raise (HookError if code == FAILED else OutOfMemory)(error.value.decode())
    return code


def allocate(size, stream=DEFAULT, hook=table.allocate):
    ptr = c_void_p()
    call(hook, size, stream, byref(ptr))
    return ptr.value or 0


def free(ptr):
    return table.deallocate(ptr, c_int(), c_size_t())


def stats(device=0):
    figures = Stats()
    table.read_stats(device, figures)
    return figures


def listed(hook, device=0):
    blocks = (Block * hook(device, None, 0))()
    hook(device, blocks, len(blocks))
    return sorted((block.address, block.size, block.kind) for block in blocks)


def own_stream():
    """One like PyTorch's own, so it must never be destroyed."""
    stream = Stream(driver.create_stream(), 0, True)
    table.add_stream(stream)
    return stream


def external_stream(blocking=False):
    return Stream(driver.create_stream(blocking=blocking), 0, False)


def forget_external_streams():
    """PyTorch never says that one has gone, but a test knows."""
    count = internals.function("_streams.group", "count_external", None, c_void_p, c_int, c_int)
    cm.Stream.default(0)  # This opens the device.
    add_external_stream(0, 0)  # The count is now 1, whatever it was.
    count(internals.address("_streams.group", "torch_streams"), 0, -1)
    internals.wait_for_device(0)


thrown = []
_throw = CFUNCTYPE(None, c_char_p)(lambda message: thrown.append(message.decode()))
_addresses = plain.addresses(ctypes.cast(_throw, c_void_p).value)
plain_allocate = CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(_addresses["allocate"])
plain_free = CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(_addresses["deallocate"])
plain_record_stream = CFUNCTYPE(None, c_void_p, c_void_p)(_addresses["set_record_stream_fn"])
plain_begin_capture = CFUNCTYPE(None, c_int)(_addresses["set_begin_allocate_to_pool"])
