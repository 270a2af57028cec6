"""The stress on one thread, once for each driver call that it makes, with that call failing."""

import gc
from concurrent.futures import ThreadPoolExecutor

import cymempool as cm
from codegen.wanted import FUNCTIONS
from tests.simdriver import control
from tests.stress.checker import Checker
from tests.stress.worker import Shared, Worker

# When one of these fails, what it was to release cannot be had back. All else must still hold.
RELEASING = {
    "cuEventDestroy",
    "cuMemAddressFree",
    "cuMemPoolDestroy",
    "cuMemRelease",
    "cuStreamDestroy",
}
BEFORE_POOL_DESTROY = "cuThreadExchangeStreamCaptureMode"


def run_with_faults(make_allocator, operations, seed):
    """Return the names of the functions that were made to fail."""
    checker = Checker()
    bystander = cm.Arena(cm.HOST)  # its trims drain the deferred queue
    failed = set()

    def holdings():
        for _ in range(2):  # an arena's upstream is let go only once the arena is
            gc.collect()
            control.settle()
            bystander.trim_to(0)
        live = control.live()
        del live["events"]  # the legacy stream keeps a few for good
        return live

    def scenario():
        tolerated = (cm.CudaError, cm.OutOfMemoryError)
        try:
            shared = Shared(make_allocator())
        except tolerated:
            return
        Worker(shared, checker, seed, tolerated).run(operations)
        assert shared.allocator.stats().used == 0

    def on_a_new_thread():  # a failed call can leave a context pushed
        with ThreadPoolExecutor(1) as thread:
            thread.submit(scenario).result()

    def fail_once(function, call):
        before = holdings()
        with control.fail(function, "OUT_OF_MEMORY" if call % 2 else "UNKNOWN", after=call) as fault:
            on_a_new_thread()
            after = holdings()
            if not fault.fired:
                return False
        lost_pool = function == BEFORE_POOL_DESTROY and after["pools"] > before["pools"]
        assert after == before or function in RELEASING or lost_pool, (function, call, before, after)
        return True

    cm.MemPool(0).allocate(1, cm.SYNC)  # makes the service stream, which is kept for good
    on_a_new_thread()
    gc.freeze()
    for function in FUNCTIONS:
        call = 0
        while fail_once(function, call):
            failed.add(function)
            call += 1
    return failed
