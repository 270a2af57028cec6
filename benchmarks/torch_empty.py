"""`torch.empty` on cymempool against PyTorch's own allocator: python benchmarks/torch_empty.py

Each allocator has processes of its own. They take turns, so that a slow spell of the machine falls on both.
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from common import Report
from torch_turns import ARENA, NATIVE, TorchTurns
from worker import Worker, WorkerError

PROCESSES = 4  # for each allocator: a process's layout in memory moves such a short call by a few %
ROUNDS = 15


def compare(report: Report, workers: list[Worker]) -> None:
    for name, on_side_stream in (("default stream", False), ("side stream", True)):
        times: dict[Worker, list[float]] = {worker: [] for worker in workers}
        for number in range(ROUNDS):
            for worker in workers[::-1] if number % 2 else workers:
                times[worker].append(worker.ask("time_empty", on_side_stream))
        each = list(map(statistics.median, times.values()))
        theirs, ours = statistics.median(each[::2]), statistics.median(each[1::2])
        report.line(
            f"torch.empty, {name}: {ours:.0f} ns ({min(each[1::2]):.0f} to {max(each[1::2]):.0f}), "
            f"PyTorch's {theirs:.0f} ({min(each[::2]):.0f} to {max(each[::2]):.0f})",
            "no slower",
            ours <= theirs,
        )


def main() -> int:
    report, allocators = Report(), PROCESSES * [NATIVE, ARENA]
    workers = [Worker() for _ in allocators]
    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(lambda worker, name: worker.load(TorchTurns, name), workers, allocators))
        compare(report, workers)
    except WorkerError as error:
        sys.exit(str(error))
    finally:
        for worker in workers:
            worker.stop()
    return report.missed


if __name__ == "__main__":
    sys.exit(main())
