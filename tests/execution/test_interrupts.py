"""Ctrl-C and failed driver calls, at every point of every route."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import cymempool as cm
from cymempool import ops
from tests.execution.routes import awaited, held, wait_until
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import MiB, pinned_arena

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")]
PACKAGE = os.path.dirname(cm.__file__)


@contextlib.contextmanager
def interrupt_at(nth):
    """Raise KeyboardInterrupt at the package's nth call, line or return. The list says whether it did."""
    events, fired, tracer = itertools.count(), [], sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if next(events) == nth:
            fired.append(True)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.settrace(tracer)


def one_step(op, stream):
    """Start an await and cancel it. asyncio itself does not survive an interrupt at any point."""

    async def main():
        with cm.using_policy(cm.SingleStream(stream)):
            steps = op.__await__()
        with contextlib.suppress(KeyboardInterrupt, StopIteration), contextlib.closing(steps):
            next(steps)

    asyncio.run(main())


STARTS = {
    "schedule": lambda op, stream: op.schedule(cm.SingleStream(stream)).add_done_callback(id),
    "await": one_step,
    "async_on": lambda op, stream: op.async_on(stream),
    "sync_on": lambda op, stream: op.sync_on(stream),
    "graph": lambda op, stream: op.graph(stream).launch().async_on(stream),
}


def disturbed_run(route, disturbance):
    """Start an op behind a backlog of futures, and check what follows. Return what `disturbance` gave."""
    stream, pool = cm.Stream(0), cm.get_device_pool(0)
    policy = cm.SingleStream(stream)
    gate = None if route in ("sync_on", "graph") else held(stream)
    futures = [ops.value(4).schedule(policy) for _ in range(4)]
    shared = ops.with_context(lambda context: ops.ones(4).async_on(context.stream)).shared()
    op = shared.then(ops.to_host)
    with disturbance as outcome:
        STARTS[route](op.map(np.sum) if route in ("schedule", "await") else op, stream)

    futures += [ops.ones(4).then(ops.to_host).map(np.sum).schedule(policy) for _ in range(2)]
    user = shared.then(ops.to_host).map(np.sum).schedule(policy)
    if gate:
        gate.open()
    assert [future.result(5) for future in futures] == [4] * 6
    assert isinstance(user.exception(5), cm.Error) or user.result() == 4
    assert ops.ones(4).sync_on(stream).to_host().sum() == 4
    assert cm.pool_for_stream(stream) is pool
    return outcome


@pytest.mark.parametrize("route", STARTS)
def test_an_interrupt_at_any_point_leaves_the_stream_and_later_futures_working(route):
    cm.set_device_pool(0, cm.Arena(0))
    disturbed_run(route, contextlib.nullcontext())
    interrupted = list(
        itertools.takewhile(bool, (disturbed_run(route, interrupt_at(nth)) for nth in itertools.count()))
    )
    assert len(interrupted) > 100


@contextlib.contextmanager
def failure_at(nth):
    """The calls that free an object are spared, as their failure can only leak it."""
    frees = (
        *control.IRREVERSIBLE,
        "cuCtxGetCurrent",
        "cuCtxPushCurrent",
        "cuEventDestroy",
        "cuGraphDestroy",
        "cuGraphExecDestroy",
        "cuUserObjectRelease",
        "cuStreamDestroy",
    )
    with control.fail(None, "UNKNOWN", after=nth, spare=frees) as fault, contextlib.suppress(cm.CudaError):
        yield fault


@pytest.mark.simulated
@pytest.mark.parametrize("route", ["sync_on", "graph"])
def test_a_failed_call_at_any_point_does_too(route):
    cm.set_device_pool(0, cm.Arena(0))
    disturbed_run(route, contextlib.nullcontext())
    faults = (disturbed_run(route, failure_at(nth)) for nth in itertools.count())
    assert len(list(itertools.takewhile(lambda fault: fault.fired, faults))) > 10


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cuStreamAddCallback", "cuEventRecord", "cuEventQuery", "cuStreamCreate"])
def test_a_failure_to_watch_fails_one_future_and_only_after_its_work(call):
    stream = cm.Stream(0)
    policy = cm.SingleStream(stream)
    gate = driver.Gate(stream).open_after(0.05)
    with control.fail(call, "UNKNOWN"):
        futures = [ops.value(1).schedule(policy) for _ in range(8)]
        errors = [future.exception(5) for future in reversed(futures)]
    assert gate.is_open
    assert [type(error) for error in errors if error] == [cm.CudaError]
    assert ops.value(1).schedule(policy).result(5) == 1


@pytest.fixture
def ctrl_c():
    """Sends SIGINT a moment after it is called."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    yield timer.start
    timer.cancel()
    signal.signal(signal.SIGINT, handler)


WAITS = {
    "sync_on": lambda stream, tensor, pinned: ops.ones(4).sync_on(stream),
    "sync of its input": lambda stream, tensor, pinned: ops.copy(tensor).sync(),
    "result": lambda stream, tensor, pinned: ops.ones(4).schedule(cm.SingleStream(stream)).result(),
    "part-way": lambda stream, tensor, pinned: ops.to_host(tensor).map(sum).async_on(stream),
    "graph": lambda stream, tensor, pinned: ops.ones(4).graph(stream),
    "host copy": lambda stream, tensor, pinned: ops.copy_into(pinned, np.ones(4, "f")).sync_on(stream),
    "to_host": lambda stream, tensor, pinned: tensor.to_host(),
    "numpy": lambda stream, tensor, pinned: memoryview(ops.copy_into(pinned, tensor).async_on(stream)),
    "stream": lambda stream, tensor, pinned: stream.synchronize(),
    "event": lambda stream, tensor, pinned: stream.record().synchronize(),
    "host stream": lambda stream, tensor, pinned: cm.Stream(cm.HOST).wait(stream),
    "pageable copy": lambda stream, tensor, pinned: cm.Tensor.from_dlpack(np.ones(4), stream=stream).copy(),
    "event loop": lambda stream, tensor, pinned: asyncio.run(awaited(ops.copy(tensor))),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_blocking_wait(wait, ctrl_c):
    stream = cm.Stream(0)
    tensor, pinned = ops.ones(4).sync_on(stream), cm.Tensor(4, allocator=pinned_arena())
    ops.copy(tensor).then(ops.to_host).sync()
    with held(stream) as gate:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
            WAITS[wait](stream, tensor, pinned)
        assert not gate.is_open
    assert ops.to_host(tensor).sync_on(stream).sum() == 4


def test_ctrl_c_ends_a_wait_for_a_dropped_futures_memory(ctrl_c):
    stream = cm.Stream(0)
    with cm.using_pool(cm.Arena(0, limit="8MiB")), held(stream) as gate:
        ops.empty(6 * MiB, "uint8").schedule(cm.SingleStream(stream))
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
            ops.empty(6 * MiB, "uint8").sync_on(cm.Stream(0))
        assert not gate.is_open


def test_an_interrupted_sync_keeps_what_its_work_uses(ctrl_c):
    stream, arena = cm.Stream(0), cm.Arena(0)
    arena.allocate(256, stream).close()
    with held(stream), cm.using_pool(arena):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
            ops.with_context(lambda context: context.allocate(256)).map(lambda _: None).sync_on(stream)
        time.sleep(0.01)
        assert arena.stats().used == 256
    wait_until(lambda: arena.stats().used == 0)


def test_a_shared_op_outlasts_an_interrupt_of_its_first_users_wait(ctrl_c):
    source = ops.ones(4).sync()
    ops.to_host(source).sync()
    shared = ops.to_host(source).map(sum).shared()
    with held(source.buffer.stream), pytest.raises(KeyboardInterrupt):
        ctrl_c()
        shared.sync()
    assert shared.sync() == 4


def test_and_reads_its_arrays_as_they_were_then(ctrl_c):
    stream, array = cm.Stream(0), np.ones(4)
    ops.ones(4).then(ops.to_host).sync()
    shared = ops.zip(ops.ones(4).then(ops.to_host).map(sum), ops.from_host(array)).shared()
    with held(stream):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
            shared.sync_on(stream)
        array[:] = 9
    assert shared.sync()[1].to_host().sum() == 4


def test_an_interrupt_inside_a_shared_op_is_only_its_first_users(device):
    def press(_):
        raise KeyboardInterrupt

    shared = ops.value(1).map(press).shared()
    with pytest.raises(KeyboardInterrupt):
        shared.sync()
    with pytest.raises(cm.Error, match="interrupted by KeyboardInterrupt"):
        shared.schedule().result(5)


def test_system_exit_on_a_worker_is_the_futures_error():
    stream = cm.Stream(0)
    with held(stream):
        futures = [
            ops.ones(4).then(ops.to_host).map(fn).schedule(cm.SingleStream(stream)) for fn in (sys.exit, sum)
        ]
    assert isinstance(futures[0].exception(5), SystemExit)
    assert futures[1].result(5) == 4
