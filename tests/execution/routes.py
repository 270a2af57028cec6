"""Every way of running an op, each as a function that returns the finished value."""

import asyncio
import functools
import gc
import time

import cymempool as cm
from cymempool._execution.job import Job
from cymempool._execution.run import Run
from tests.support import driver


async def awaited(awaitable):
    return await awaitable


def run_async_on(op, device):
    stream = cm.Stream(device)
    value = op.async_on(stream)
    stream.synchronize()
    return value


def run_graph(op, device):
    with op.graph() as graph:
        return graph.launch().sync()


ROUTES = {
    "sync": lambda op, device: op.sync(),
    "sync_on": lambda op, device: op.sync_on(cm.Stream(device)),
    "async_on": run_async_on,
    "await": lambda op, device: asyncio.run(awaited(op)),
    "schedule": lambda op, device: op.schedule().result(),
    "await_future": lambda op, device: asyncio.run(awaited(op.schedule(cm.RoundRobin(device)))),
    "graph": run_graph,
}


@functools.cache
def make_room_for_streams():
    """A GPU's driver waits for queued work when it needs room for more streams than it has had at once."""
    for handle in [driver.create_stream() for _ in range(256)]:
        driver.destroy_stream(handle)


def held(stream):
    """A closed gate. It opens by itself in the end, so that a wrong wait fails rather than hangs."""
    make_room_for_streams()
    return driver.Gate(stream).open_after(5)


def wait_until(condition):
    """For what the library's own threads do a moment later."""
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def unfinished_ops():
    """How many ops are still being submitted, or are kept for work that has yet to finish."""
    gc.collect()
    jobs = [thing for thing in gc.get_objects() if type(thing) is Job]
    return sum(
        not job.finished.done for job in jobs if job.submitted.done or any(map(is_run, gc.get_referents(job)))
    )


def is_run(thing):
    return type(thing) is Run
