"""Threads allocate, fill, check and free on many streams under a tight limit. Any wrong byte fails it."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cymempool as cm
from tests.stress.checker import Checker
from tests.stress.faults import run_with_faults
from tests.stress.worker import Shared, Worker

LIMIT_PER_THREAD = 5 << 20  # the blocks that a thread holds average a quarter of this
LARGE_LIMIT_FACTOR = 4


def make_allocator(options):
    limit = max(options.threads, 2) * LIMIT_PER_THREAD * (LARGE_LIMIT_FACTOR if options.large else 1)
    if options.allocator == "pool":
        return cm.MemPool(0)
    if options.allocator == "pinned":
        return cm.Arena(cm.HOST, pinned=True, limit=limit, debug=options.debug)
    upstream = cm.MemPool(0) if options.allocator == "slabs" else None
    return cm.Arena(0, upstream=upstream, limit=limit, debug=options.debug)


def run_threads(options):
    shared = Shared(make_allocator(options), 0.8) if options.large else Shared(make_allocator(options))
    workers = [Worker(shared, Checker(), f"{options.seed}-{index}") for index in range(options.threads)]
    sys.setswitchinterval(2e-4)
    began = time.perf_counter()
    with ThreadPoolExecutor(options.threads) as threads:
        list(threads.map(lambda worker: worker.run(options.operations // options.threads), workers))
    seconds = time.perf_counter() - began

    for stream in shared.streams:
        stream.synchronize()
    stats = shared.allocator.stats()
    assert (stats.used, stats.live_count) == (0, 0), stats
    assert stats.limit is None or stats.peak_reserved <= stats.limit, stats
    if options.debug:
        assert shared.allocator.overruns() == shared.allocator.leaks() == []
    print(
        f"{options.operations} operations in {seconds:.1f} s: {stats.total_count} allocations, "
        f"{sum(worker.refusals for worker in workers)} refused at the limit, "
        f"{sum(worker.checker.bytes_checked for worker in workers)} bytes checked, none wrong"
        + (", no guard touched" if options.debug else "")
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--operations", type=int, default=20_000)
    parser.add_argument("--threads", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--allocator", choices=("arena", "slabs", "pinned", "pool"), default="arena")
    parser.add_argument("--large", action="store_true", help="use mostly large blocks, which need spans")
    parser.add_argument("--debug", action="store_true", help="use a debug arena")
    parser.add_argument(
        "--faults", action="store_true", help="on the simulated driver: fail each call in turn"
    )
    options = parser.parse_args()
    if options.faults:
        options.threads = 1
        failed = run_with_faults(lambda: make_allocator(options), options.operations, options.seed)
        print("survived a failure of", *sorted(failed))
    else:
        run_threads(options)


main()
