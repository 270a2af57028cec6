"""What a worker does inside PyTorch, on one allocator. Every turn gives its memory back."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from common import MiB

import cymempool as cm

NATIVE, EXPANDABLE, ARENA, SLABS = "PyTorch", "expandable segments", "cuda-arena", "cuda-slabs"
ALLOCATORS = (NATIVE, EXPANDABLE, ARENA, SLABS)
SLOWEST_TURN = 20  # seconds
EMPTY_CALLS = 5000

torch: Any  # Imported in the worker, once its settings are in the environment.


class Turn(NamedTuple):
    times: list[float]  # ms a step, in each round but the first, which warms up
    results: list[float]  # of every step
    reserved: int  # the peak
    live: int  # the peak that was requested
    left: int  # still reserved when the turn began


class TorchTurns:
    """The methods that the main process can call."""

    def __init__(self, allocator: str) -> None:
        global torch
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
        if allocator == EXPANDABLE:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic algorithms need it.
        import torch

        is_ours = allocator in (ARENA, SLABS)
        if is_ours:
            cm.install(allocator, libraries=["torch"])
        torch.cuda.set_device(0)
        torch.empty(1, device="cuda")
        assert torch.cuda.get_allocator_backend() == ("cymempool" if is_ours else "native")
        assert is_ours or torch.cuda.memory_snapshot()[0]["is_expandable"] == (allocator == EXPANDABLE)

    def join(self, backend: str, store: str, ranks: int, rank: int) -> None:
        torch.distributed.init_process_group(backend, f"file://{store}", world_size=ranks, rank=rank)

    def leave(self) -> None:
        torch.distributed.destroy_process_group()

    def rehearse(self, workload: str) -> None:
        """Import the job's modules and load its kernels, which takes longer than a turn."""
        self.turn(workload, 0, 2, None)
        gc.freeze()  # Later collections need not look through those modules.

    def turn(self, workload: str, rounds: int, steps: int, limit: int | None) -> Turn:
        """Run a job from its start. The host waits for the device at the end of each round."""
        from traces import torch_workloads

        self.give_back()
        capacity = torch.cuda.mem_get_info()[1]
        if limit:
            torch.cuda.set_per_process_memory_fraction(limit / capacity)
        try:
            return _run(getattr(torch_workloads, workload), rounds, steps)
        except Exception as error:
            failure = error.with_traceback(None)  # Its frames hold the job's tensors.
            failure.__context__ = failure.__cause__ = None
        finally:
            self.give_back()
            if limit:
                torch.cuda.set_per_process_memory_fraction(1.0)
        raise failure

    def give_back(self) -> None:
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def time_empty(self, on_side_stream: bool) -> float:
        """Return the ns that making and dropping a tensor of 1 MiB takes."""
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        empty, device = torch.empty, torch.device("cuda", 0)
        with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
            empty(MiB // 4, device=device)
            began = time.perf_counter_ns()
            for _ in range(EMPTY_CALLS):
                empty(MiB // 4, device=device)
            return (time.perf_counter_ns() - began) / EMPTY_CALLS


def _run(workload: Callable[[], Any], rounds: int, steps: int) -> Turn:
    torch.cuda.reset_peak_memory_stats()
    left, job, times, results = torch.cuda.memory_reserved(), workload(), [], []
    try:
        for _ in range(1 + rounds):
            if steps * sum(times[1:]) > 1000 * SLOWEST_TURN:
                raise TimeoutError(f"stopped after {SLOWEST_TURN} s, at {times[-1]:.0f} ms a step")
            began = time.perf_counter()
            results += torch.stack([next(job) for _ in range(steps)]).tolist()
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - began) / steps)
    finally:
        job.close()
    stats = torch.cuda.memory_stats()
    return Turn(times[1:], results, stats["reserved_bytes.all.peak"], stats["requested_bytes.all.peak"], left)
