"""Records the RMM log and the PyTorch snapshots in this folder, with the figures that those libraries report.

python record_peers.py FOLDER      # needs a GPU, RMM and PyTorch
"""

import contextlib
import gzip
import json
import pickle
import random
import sys
import tempfile
import threading
from pathlib import Path


def record_rmm(folder):
    import rmm
    from rmm.pylibrmm.stream import Stream

    with tempfile.TemporaryDirectory() as scratch:
        pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 0, 2 << 30)
        counter = rmm.mr.StatisticsResourceAdaptor(pool)
        logger = rmm.mr.LoggingResourceAdaptor(counter, f"{scratch}/log.csv")
        streams = [rmm.pylibrmm.stream.DEFAULT_STREAM, Stream(), Stream()]
        choose, held = random.Random(1), {}
        for _ in range(200):
            size, stream = choose.randrange(1, 16 << 20), choose.choice(streams)
            held[choose.randrange(24)] = rmm.DeviceBuffer(size=size, stream=stream, mr=logger)
        with contextlib.suppress(MemoryError):
            rmm.DeviceBuffer(size=1 << 40, mr=logger)
        kept = held.popitem()
        other_thread = threading.Thread(target=held.clear)
        other_thread.start()
        other_thread.join()
        logger.flush()
        (log,) = Path(scratch).iterdir()
        (folder / "rmm.csv.gz").write_bytes(gzip.compress(log.read_bytes()))
        counts = counter.allocation_counts
        del kept
    return {
        "rmm.csv.gz": {"version": rmm.__version__, "peak": counts.peak_bytes, "end": counts.current_bytes}
    }


def record_torch(folder):
    import torch

    def step():
        optimizer.zero_grad()
        batch = torch.randn(777, 1000, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            batch.record_stream(side)
            torch.cuda._sleep(20_000_000)  # so that the batch's free completes later than it is asked for
            batch.sum()
        model(batch).square().mean().backward()
        optimizer.step()

    def save(name):
        (folder / name).write_bytes(gzip.compress(pickle.dumps(torch.cuda.memory._snapshot())))
        stats = torch.cuda.memory_stats()
        figures[name] = {
            "version": torch.__version__,
            "peak": stats["requested_bytes.all.peak"],
            "end": stats["requested_bytes.all.current"],
            "peak_reserved": torch.cuda.max_memory_reserved(),
            "max_memory_allocated": torch.cuda.max_memory_allocated(),
        }

    figures = {}
    torch.cuda.memory._record_memory_history(stacks="python")
    side = torch.cuda.Stream()
    model = torch.nn.Sequential(
        torch.nn.Linear(1000, 3000), torch.nn.ReLU(), torch.nn.Linear(3000, 10)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    step()
    step()
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    save("torch.pickle.gz")

    # Again with a history that starts mid-run, and C++ frames.
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(stacks="all", clear_history=True)
    step()
    save("torch_midrun.pickle.gz")
    return figures


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "reported.json").write_text(
        json.dumps(record_rmm(folder) | record_torch(folder), indent=2) + "\n"
    )
