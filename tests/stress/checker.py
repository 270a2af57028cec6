"""Fills blocks and checks them in stream order, waiting for the streams only now and then."""

import ctypes
import functools

from tests.simdriver import control
from tests.support import driver

LARGEST_BLOCK = 4 << 20
PAGE = 2 << 20
_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@functools.cache
def queue(name, count):
    """A driver function that queues work. The test helpers would take most of a long run's time."""
    if control.active():
        return functools.partial(driver.call, name)  # exempt from injected faults
    function = getattr(ctypes.PyDLL("libcuda.so.1"), name)
    function.argtypes = (ctypes.c_uint64,) * count
    return lambda *arguments: driver.check(name, function(*arguments))


class Checker:
    """One thread's checks. That thread must have the device's context current."""

    def __init__(self):
        self.scratch = driver.Pinned(4 * LARGEST_BLOCK)
        self.bytes_checked = 0
        self._offset = 0
        self._expected = []
        self._streams = set()

    def fill(self, ptr, size, byte, stream, *, pinned):
        end = ptr + size
        while ptr < end:  # the driver refuses a fill that spans pinned pages
            stop = min(end, (ptr // PAGE + 1) * PAGE) if pinned else end
            queue("cuMemsetD8Async", 4)(ptr, byte, stop - ptr, stream.handle)
            ptr = stop

    def expect(self, ptr, size, byte, stream, *, finished_by=None):
        """Copy the block out in the stream's order. `finished_by` is a stream that will wait for that."""
        if self._offset + size > self.scratch.size:
            self.verify()
        copy = self.scratch.ptr + self._offset
        queue("cuMemcpyAsync", 4)(copy, ptr, size, stream.handle)
        self._expected.append((copy, ptr, size, byte))
        self._streams.add(finished_by or stream)
        self._offset += size

    def verify(self):
        for stream in self._streams:
            driver.synchronize(stream)
        for copy, ptr, size, byte in self._expected:
            if ctypes.string_at(copy, 1)[0] != byte or _memcmp(copy, copy + 1, size - 1):
                found = sorted(set(ctypes.string_at(copy, size)))
                raise AssertionError(f"the {size} bytes at {ptr:#x} should all be {byte}, but are {found}")
            self.bytes_checked += size
        self._offset = 0
        self._expected.clear()
        self._streams.clear()
