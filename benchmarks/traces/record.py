"""Records one of torch_workloads.py as a trace, from PyTorch's own memory history.

python benchmarks/traces/record.py experts_train experts_train.csv.gz
"""

import argparse
import gzip
import itertools
import tempfile
from pathlib import Path

import torch
import torch_workloads

from cymempool._trace.columns import RMM_COLUMNS
from cymempool._trace.events import ALLOCATE, FREE
from cymempool._trace.read import choose_trace, read_traces

STEPS = {
    "two_towers_train": 12,
    "checkpoint_train": 16,
    "experts_train": 12,
    "threads_serve": 9,
    "growing_tensors": 200,
}


def write_log(snapshot: Path, destination: Path) -> None:
    trace = choose_trace(read_traces(snapshot))
    events = trace.events[["kind", "pointer", "size", "stream"]].tolist()
    actions = {ALLOCATE: "allocate", FREE: "free"}
    with gzip.open(destination, "wt") as log:
        print(*RMM_COLUMNS, sep=",", file=log)
        for index, (kind, pointer, size, stream) in enumerate(events):
            if kind in actions:
                print(f"1,00:00:00.{index:06},{actions[kind]},{pointer:#x},{size},{stream:#x}", file=log)
    print(f"{trace.event_count:,} events, and a peak of {trace.peak_used:,} live bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=STEPS)
    parser.add_argument("destination", type=Path)
    options = parser.parse_args()
    torch.cuda.memory._record_memory_history(context=None, stacks="python")
    steps = getattr(torch_workloads, options.workload)()
    for result in itertools.islice(steps, STEPS[options.workload]):
        print(f"{float(result):.3f}", end=" ", flush=True)
    print(f"\nPyTorch reserved {torch.cuda.max_memory_reserved():,} bytes")
    with tempfile.TemporaryDirectory() as folder:
        snapshot = Path(folder, "history.pickle")
        torch.cuda.memory._dump_snapshot(str(snapshot))
        steps.close()
        write_log(snapshot, options.destination)


if __name__ == "__main__":
    main()
