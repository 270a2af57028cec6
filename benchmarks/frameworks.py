"""Real work inside PyTorch: the time of a step, and the memory reserved, on its allocators and on ours.

An allocator is chosen once in a process, so each has its own. They start side by side, and then take turns
with the whole device. A turn runs a job from its start, and gives its memory back. Some jobs need
torchvision or transformers. Exits with status 1 if a target is missed or could not be checked.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from common import MiB, Report
from torch_turns import ALLOCATORS, ARENA, EXPANDABLE, NATIVE, SLABS, TorchTurns, Turn
from worker import Worker, WorkerError

SAME_TIME = 1.01
SAME_TIME_AS = ((ARENA, NATIVE), (ARENA, EXPANDABLE), (SLABS, NATIVE))


class Job(NamedTuple):
    workload: str  # in traces/torch_workloads.py
    rounds: int  # after one that warms up
    steps: int  # in a round
    turns: int = 1  # More where the host sets the pace, since its speed varies.
    is_deterministic: bool = False
    backend: str | None = None
    ranks: int = 1


JOBS = {
    "gpt2": Job("gpt2", rounds=16, steps=2, is_deterministic=True),
    "resnet50": Job("resnet50", rounds=6, steps=2, is_deterministic=True),
    "checkpoint": Job("checkpoint_train", rounds=7, steps=2),
    "experts": Job("experts_train", rounds=5, steps=2, turns=2),
    "serve": Job("threads_serve", rounds=8, steps=1, turns=2),
    "growing": Job("growing_tensors", rounds=9, steps=20, turns=2),
    "two-towers": Job("two_towers_train", rounds=5, steps=4, turns=2),
    "fsdp2-nccl": Job("fsdp2", rounds=24, steps=4, backend="nccl"),
    "fsdp2-gloo": Job("fsdp2", rounds=4, steps=2, backend="gloo", ranks=2),  # NCCL refuses to share a GPU.
}
DEFAULT_JOBS = [name for name, job in JOBS.items() if job.ranks == 1]


def side_by_side(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(items) or 1) as threads:
        return list(threads.map(function, items))


def step_time(turns: list[Turn]) -> float:
    """Every turn takes the same steps from an empty pool, so a round's best time is the least disturbed."""
    return statistics.mean(map(min, zip(*(turn.times for turn in turns), strict=True)))


def peak_reserved(turns: list[Turn]) -> int:
    return max(turn.reserved for turn in turns)


def judge(report: Report, name: str, job: Job, done: dict[str, list[Turn]], limited: bool) -> None:
    """Check the targets, given the turns of the allocators that completed."""

    def check(ours: str, theirs: str, what: str, figure: Any, target: str, holds: Any) -> None:
        title = f"{name}: {what} of {ours} over that of {theirs}"
        if ours in done and theirs in done:
            ratio = figure(done[ours]) / figure(done[theirs])
            report.line(f"{title}: {ratio:.4f}", target, holds(ratio))
        elif theirs in done or not limited:  # Under a limit, a peer that fails sets no target.
            report.line(f"{title}: not measured", target, False)

    if job.backend != "gloo":  # Its step is mostly copies on the host, whose time varies by far more.
        for ours, theirs in SAME_TIME_AS:
            check(ours, theirs, "step time", step_time, f"at most {SAME_TIME}", lambda x: x <= SAME_TIME)
    if not limited:
        check(ARENA, EXPANDABLE, "reserved memory", peak_reserved, "under 1", lambda x: x < 1)
        for ours in (ARENA, SLABS):
            check(ours, NATIVE, "reserved memory", peak_reserved, "at most 1", lambda x: x <= 1)
    # With too little memory for its workspace, cuDNN takes another algorithm.
    if job.is_deterministic and not limited:
        losses = {tuple(turn.results) for turns in done.values() for turn in turns}
        report.line(f"{name}: the losses of {len(done)} allocators", "identical", len(losses) == 1)


class Run:
    def __init__(self, report: Report, ranks: int) -> None:
        self._report = report
        self.workers = {allocator: [Worker() for _ in range(ranks)] for allocator in ALLOCATORS}

    def _on_ranks(self, name: str, allocator: str, ranks: int, call: Callable[[Worker, int], Any]) -> Any:
        """Return what each rank answered, or None if one failed."""
        try:
            return side_by_side(lambda rank: call(self.workers[allocator][rank], rank), list(range(ranks)))
        except WorkerError as error:
            self._report.line(f"{name}, {allocator}: {error}")
            return None

    def start(self) -> None:
        def load(allocator: str) -> Any:
            ranks = len(self.workers[allocator])
            return self._on_ranks("start", allocator, ranks, lambda each, _: each.load(TorchTurns, allocator))

        for allocator, answers in zip(ALLOCATORS, side_by_side(load, list(ALLOCATORS)), strict=True):
            if not answers:
                for worker in self.workers.pop(allocator):
                    worker.stop()

    def compare(self, name: str, job: Job, limit_ratio: float | None) -> None:
        def prepare(allocator: str) -> Any:
            def on_rank(worker: Worker, rank: int) -> None:
                if job.backend:
                    worker.ask(
                        "join", job.backend, f"{folder}/{ALLOCATORS.index(allocator)}", job.ranks, rank
                    )
                worker.ask("rehearse", job.workload)

            return self._on_ranks(name, allocator, job.ranks, on_rank)

        with tempfile.TemporaryDirectory() as folder:
            answers = side_by_side(prepare, list(self.workers))
            ready = [allocator for allocator, answer in zip(self.workers, answers, strict=True) if answer]
            done = self._take_turns(name, job, ready, None)
            if limit_ratio and done:
                limit = round(limit_ratio * max(turn.live for turns in done.values() for turn in turns))
                self._take_turns(f"{name} in {limit // MiB} MiB", job, list(done), limit)
            if job.backend:
                side_by_side(
                    lambda each: self._on_ranks(name, each, job.ranks, lambda worker, _: worker.ask("leave")),
                    list(self.workers),
                )

    def _take_turns(self, name: str, job: Job, ready: list[str], limit: int | None) -> dict[str, list[Turn]]:
        def take(worker: Worker, _: int) -> Turn:
            return worker.ask("turn", job.workload, job.rounds, job.steps, limit)

        done: dict[str, list[Turn]] = {allocator: [] for allocator in ready}
        for number in range(job.turns):
            for allocator in list(done)[:: -1 if number % 2 else 1]:
                if not (ranks := self._on_ranks(name, allocator, job.ranks, take)):
                    del done[allocator]
                    continue
                done[allocator].append(turn := max(ranks, key=lambda turn: turn.reserved))
                self._report.line(
                    f"{name}, {allocator}: {step_time([turn]):.2f} ms a step; {turn.reserved // MiB} MiB "
                    f"reserved for {turn.live // MiB} live ({turn.reserved / turn.live:.3f})"
                    + (f", with {turn.left // MiB} left from before" if turn.left else "")
                )
        if job.turns > 1 and done:
            times = ", ".join(f"{allocator} {step_time(turns):.2f}" for allocator, turns in done.items())
            self._report.line(f"{name}, ms a step, from the best of each round: {times}")
        judge(self._report, name, job, done, limit is not None)
        return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: {' '.join(DEFAULT_JOBS)}")
    parser.add_argument("--turns", type=int, metavar="N", help="for each allocator (default: 1 or 2, by job)")
    parser.add_argument(
        "--limit", type=float, metavar="RATIO", help="also run under this multiple of the peak live bytes"
    )
    options = parser.parse_args()
    names = list(dict.fromkeys(options.jobs or DEFAULT_JOBS))
    if not set(names) <= set(JOBS):
        parser.error(f"the jobs are {', '.join(JOBS)}")
    if not all(value is None or 1 <= value <= 100 for value in (options.turns, options.limit)):
        parser.error("--turns and --limit must be from 1 to 100")
    report, began = Report(), time.monotonic()
    run = Run(report, max(JOBS[name].ranks for name in names))
    try:
        run.start()
        for name in names:
            report.line(f"{name}, {time.monotonic() - began:.0f} s into the run")
            run.compare(name, JOBS[name]._replace(turns=options.turns or JOBS[name].turns), options.limit)
    finally:
        for workers in run.workers.values():
            for worker in workers:
                worker.stop()
    return report.missed


if __name__ == "__main__":
    sys.exit(main())
