"""Fixtures for tests that every allocator, or every kind of stream, must pass."""

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import foreign_stream

DEVICE_ALLOCATORS = {
    "arena": lambda: cm.Arena(0),
    "slabs": lambda: cm.Arena(upstream=cm.MemPool(0)),
    "debug-arena": lambda: cm.Arena(0, debug=True),
    "pool": lambda: cm.MemPool(0),
    "async": lambda: cm.create_allocator("cuda-async", 0),
}
HOST_ALLOCATORS = {"host-arena": lambda: cm.Arena(cm.HOST), "host": lambda: cm.create_allocator("host")}
_ON_A_DEVICE = [pytest.param(name, marks=pytest.mark.gpu) for name in DEVICE_ALLOCATORS]


@pytest.fixture(params=[*HOST_ALLOCATORS, *_ON_A_DEVICE])
def allocator(request):
    return (HOST_ALLOCATORS | DEVICE_ALLOCATORS)[request.param]()


@pytest.fixture(params=_ON_A_DEVICE)
def device_allocator(request):
    return DEVICE_ALLOCATORS[request.param]()


@pytest.fixture(
    params=[pytest.param(kind, marks=pytest.mark.gpu) for kind in ("own", "legacy", "foreign", "per-thread")]
)
def any_stream(request):
    if request.param == "foreign":
        with foreign_stream() as stream:
            yield stream
    elif request.param == "per-thread":
        yield cm.Stream.from_handle(driver.PER_THREAD, device=0)
    else:
        yield cm.Stream(0) if request.param == "own" else cm.Stream.default(0)
