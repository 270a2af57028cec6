"""Driver objects for the conformance tests, all made in device 0's primary context and cleaned up after."""

import contextlib

import pytest

from tests.simdriver import calls, control
from tests.support import driver


class Maker:
    def __init__(self, cleanup):
        self.later = cleanup.callback

    def stream(self, device=0, blocking=False):
        stream = driver.create_stream(device, blocking)
        self.later(driver.destroy_stream, stream)
        return stream

    def event(self, recorded_on=None):
        event = driver.get("cuEventCreate", 2)
        self.later(driver.call, "cuEventDestroy", event)
        if recorded_on is not None:
            driver.call("cuEventRecord", event, recorded_on)
        return event

    def gate(self, stream):
        """A gate that opens by itself in the end, so that a wrong belief about the driver cannot hang."""
        return driver.Gate(stream).open_after(10 if control.active() else 1)

    def memory(self, size=4096, byte=0):
        ptr = driver.get("cuMemAlloc", size)
        self.later(driver.call, "cuMemFree", ptr)
        driver.fill(ptr, size, byte, driver.LEGACY)
        driver.synchronize(driver.LEGACY)
        return ptr

    def pinned(self, size=4096):
        pinned = driver.Pinned(size)
        self.later(pinned.close)
        return pinned

    def pool(self, *arguments, threshold=2**64 - 1, **options):
        pool = driver.get("cuMemPoolCreate", calls.pool_properties(*arguments, **options))
        self.later(driver.call, "cuMemPoolDestroy", pool)
        assert calls.set_pool_attribute(pool, "release_threshold", threshold) == "SUCCESS"
        return pool

    def block(self, pool, size, stream):
        ptr = driver.get("cuMemAllocFromPoolAsync", size, pool, stream)
        self.later(driver.call, "cuMemFreeAsync", ptr, stream)
        return ptr

    def addresses(self, size):
        base = driver.get("cuMemAddressReserve", size, 0, 0, 0)
        self.later(driver.call, "cuMemAddressFree", base, size)
        return base

    def pages(self, size=calls.PAGE, **options):
        handle = driver.get("cuMemCreate", size, calls.page_properties(**options), 0)
        self.later(driver.call, "cuMemRelease", handle)
        return handle

    def mapping(self, ptr, size=calls.PAGE, handle=None, accessible=True):
        driver.call("cuMemMap", ptr, size, 0, handle or self.pages(size), 0)
        self.later(lambda: driver.is_mapped(ptr) and driver.call("cuMemUnmap", ptr, size))
        if accessible:
            driver.call("cuMemSetAccess", ptr, size, calls.grant(), 1)
        return ptr

    def capture(self, stream, mode="global"):
        capture = driver.Capture(stream, mode)
        self.later(capture.destroy)
        return capture


@pytest.fixture
def make():
    with driver.context(0), contextlib.ExitStack() as cleanup:
        yield Maker(cleanup)
        driver.open_all_gates()
        driver.call("cuCtxSynchronize")


@pytest.fixture
def stream(make):
    return make.stream()


@pytest.fixture
def controls():
    yield control
    control.clear_faults()
    control.clear_attributes()
