"""MemPool against its peers, and perftest against cuda.bindings. Needs a GPU, cuda-python and RMM.

It exits with 1 if a target is missed.
"""

import contextlib
import csv
import io
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import rmm
from common import MiB, medians
from cuda import core
from cuda.bindings import driver
from rmm.pylibrmm.stream import Stream as RmmStream

import cymempool as cm
from cymempool._cli import main as command_line
from cymempool._driver.device import device_name

PAIRS = 20_000
ROUNDS = 9
COPY_SIZE = 256 * MiB
COPIES = 32


def allocation_loops() -> dict[str, Callable[[], None]]:
    """Each allocates and frees 1 MiB on a stream of its own, from a driver pool of its own."""
    device = core.Device(0)
    device.set_current()
    pool, stream = cm.MemPool(0), cm.Stream(0)
    core_pool = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions())
    core_stream = device.create_stream()
    rmm_pool, rmm_stream = rmm.mr.CudaAsyncMemoryResource(), RmmStream()
    foreign_pool, foreign_stream = cm.MemPool(0), cm.Stream.from_handle(int(core_stream.handle))

    def ours() -> None:
        for _ in range(PAIRS):
            pool.allocate(MiB, stream)

    def ours_raw() -> None:
        for _ in range(PAIRS):
            pool.deallocate_raw(pool.allocate_raw(MiB, stream))

    def ours_foreign() -> None:
        for _ in range(PAIRS):
            foreign_pool.allocate(MiB, foreign_stream)

    def cuda_core() -> None:
        for _ in range(PAIRS):
            core_pool.allocate(MiB, stream=core_stream)

    def rmm_buffer() -> None:
        for _ in range(PAIRS):
            rmm.DeviceBuffer(size=MiB, stream=rmm_stream, mr=rmm_pool)

    def rmm_raw() -> None:
        for _ in range(PAIRS):
            rmm_pool.deallocate(rmm_pool.allocate(MiB, rmm_stream), MiB, rmm_stream)

    return {
        "MemPool.allocate": ours,
        "MemPool.allocate_raw": ours_raw,
        "MemPool.allocate, another library's stream": ours_foreign,
        "cuda.core DeviceMemoryResource.allocate": cuda_core,
        "RMM CudaAsyncMemoryResource, DeviceBuffer": rmm_buffer,
        "RMM CudaAsyncMemoryResource.allocate": rmm_raw,
    }


def seconds_of(job: Callable[[], None]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def compare_allocation() -> bool:
    runs = {name: partial(seconds_of, loop) for name, loop in allocation_loops().items()}
    costs = {name: seconds / PAIRS * 1e9 for name, seconds in medians(runs, ROUNDS).items()}
    for name, cost in costs.items():
        print(f"{name:<45}{cost:8.0f} ns a pair")
    return all(costs["MemPool.allocate"] < cost for name, cost in costs.items() if "MemPool" not in name)


def perftest(*arguments: object) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = command_line(["perftest", "-f", "-v", *map(str, arguments)])
    if status:
        sys.exit(f"perftest {arguments} failed")
    (row,) = csv.DictReader(output.getvalue().splitlines())
    return {name: float(value) for name, value in row.items()}


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0])
    return result[-1]


def bindings_bandwidth() -> float:
    host, device = checked(driver.cuMemHostAlloc(COPY_SIZE, 0)), checked(driver.cuMemAlloc(COPY_SIZE))
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def copies(count: int = COPIES) -> None:
        for _ in range(count):
            checked(driver.cuMemcpyHtoDAsync(device, host, COPY_SIZE, stream))
        checked(driver.cuStreamSynchronize(stream))

    copies(2)
    seconds = seconds_of(copies)
    for result in (driver.cuStreamDestroy(stream), driver.cuMemFree(device), driver.cuMemFreeHost(host)):
        checked(result)
    return COPIES * COPY_SIZE / MiB / seconds


def compare_bandwidth() -> bool:
    reference = bindings_bandwidth()
    print(f"{'cuda.bindings, pinned to device':<45}{reference:8.0f} MB/s")
    ratios = {}
    for names in ("cuda-pinned,cuda", "cuda-pinned,cuda-async", "pinned-arena,cuda-arena"):
        bandwidth = perftest("-m", names, "-t", "bw", "-s", COPY_SIZE, "-n", COPIES, "-w", 2)["overall_bw"]
        print(f"{'perftest -m ' + names:<45}{bandwidth:8.0f} MB/s, {bandwidth / reference:.3f} of that")
        ratios[names] = bandwidth / reference
    # Only the first is the same copy between the same kinds of memory, so it must agree both ways.
    return abs(ratios["cuda-pinned,cuda"] - 1) <= 0.05 and min(ratios.values()) >= 0.95


def print_every_pair() -> None:
    names = cm.allocator_names()
    for title, column, scale, arguments in (
        ("lat, 8 B, usec", "50.0_percentile_lat", 1, ("-t", "lat", "-n", 200, "-w", 20)),
        ("bw, 4 MiB, GiB/s", "overall_bw", 1024, ("-t", "bw", "-s", "4MiB", "-n", 32, "-w", 4)),
    ):
        figures = {
            pair: perftest("-m", ",".join(pair), *arguments)[column] / scale
            for pair in itertools.product(names, repeat=2)
        }
        print(f"\n| {title} | {' | '.join(names)} |")
        for send in names:
            print(f"| {send} | {' | '.join(f'{figures[send, receive]:.1f}' for receive in names)} |")
    print("\nalloc, 1 MiB")
    for name in names:
        cost = perftest("-m", name, "-t", "alloc", "-s", "1MiB", "-n", 500, "-w", 50)["50.0_percentile_lat"]
        print(f"{name:<16}{cost:10.2f} usec")


def main() -> int:
    print(device_name(0))
    met = {"allocation": compare_allocation(), "bandwidth": compare_bandwidth()}
    print_every_pair()
    print("\n" + ", ".join(f"{name}: {'met' if ok else 'MISSED'}" for name, ok in met.items()))
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
