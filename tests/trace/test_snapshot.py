import gzip
import os
import pickle

import pytest

from cymempool._trace import snapshot
from cymempool._trace.analysis import failures, holdings
from cymempool._trace.trace import TraceError
from tests.trace.logs import read

FRAMES = [
    {"filename": "CUDACachingAllocator.cpp", "line": 0, "name": "malloc"},
    {"filename": "/env/lib/python3.12/site-packages/torch/nn/linear.py", "line": 5, "name": "forward"},
    {"filename": "/home/me/train.py", "line": 12, "name": "step"},
    {"filename": "/home/me/train.py", "line": 40, "name": "<module>"},
]


def entry(action, addr, size):
    return {"action": action, "addr": addr, "size": size, "stream": 0, "time_us": 5, "frames": FRAMES}


def segment(*blocks, device=0):
    return {
        "device": device,
        "address": 0x1000,
        "total_size": 512 * len(blocks),
        "stream": 0,
        "blocks": [
            {"size": 512, "requested_size": size, "state": state, "frames": FRAMES} for size, state in blocks
        ],
    }


def dump(folder, content):
    path = folder / "snapshot.pickle"
    path.write_bytes(pickle.dumps(content))
    return path


def test_a_block_is_live_until_its_free_completes(tmp_path):
    history = [
        entry("segment_alloc", 0x1000, 1024),
        entry("alloc", 0x1000, 100),
        entry("free_requested", 0x1000, 100),
        entry("alloc", 0x1200, 30),
        entry("free_completed", 0x1000, 100),
        {"action": "oom", "size": 1 << 40, "stream": 0, "device_free": 9, "time_us": 6, "frames": []},
        entry("snapshot", 0, 0),
    ]
    final = segment((0, "inactive"), (30, "active_allocated"), device=1)
    trace = read(dump(tmp_path, {"segments": [final], "device_traces": [[], history]}))

    assert (trace.device, trace.peak_used, trace.leaked, trace.notes) == (1, 130, 1, [])
    assert trace.events["reserved"].tolist() == [1024] * 4
    assert failures(trace).tolist() == [3]
    assert holdings(trace, trace.peak_index) == [("torch", "/home/me/train.py:12 in step", 130, 2)]


def test_blocks_older_than_the_history_count_from_its_start(tmp_path):
    history = [entry("alloc", 0x1400, 3), entry("free_completed", 0x1200, 20), entry("alloc", 0x1200, 4)]
    final = segment((100, "active_allocated"), (4, "active_pending_free"), (3, "active_allocated"))
    trace = read(dump(tmp_path, {"segments": [final], "device_traces": [history]}))

    assert (trace.peak_used, trace.unmatched_frees, trace.leaked) == (123, 0, 3)
    assert "older than the history: 2" in trace.notes[0]


def test_segments_alone_give_what_is_live(tmp_path):
    path = tmp_path / "segments.gz"
    path.write_bytes(gzip.compress(pickle.dumps([segment((7, "active_allocated"), (0, "inactive"))])))
    trace = read(path)
    assert trace.peak_used == 7
    assert "no history" in trace.notes[0]


def test_a_pickle_may_name_no_function(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(TraceError, match=r"refers to 'posix\.mkdir'"):
        read(dump(tmp_path, {"segments": [MakesFolder()]}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (5, "'segments' is missing"),
        ({"weights": [1]}, "'segments' is missing"),
        ({"segments": [], "device_traces": [[]]}, "holds no events"),
        ({"segments": [], "device_traces": [7]}, "not a PyTorch memory snapshot"),
        ({"segments": [], "device_traces": [[7]]}, "'action' is missing"),
        ({"segments": [], "device_traces": [[entry("alloc", 1, -1)]]}, "'size' cannot be -1"),
        ({"segments": [], "device_traces": [[entry("alloc", "here", 1)]]}, "'addr' cannot be 'here'"),
        ({"segments": [], "device_traces": [[entry("alloc", 1, 1 << 70)]]}, "too large"),
    ],
)
def test_other_pickles_are_refused(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        read(dump(tmp_path, content))


def test_a_cut_pickle_is_refused(tmp_path):
    path = dump(tmp_path, [segment((7, "active_allocated"))])
    os.truncate(path, 100)
    with pytest.raises(TraceError, match="the pickle is damaged"):
        read(path)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ENTRIES"])
def test_snapshots_have_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(snapshot, limit, 1000)
    with pytest.raises(TraceError, match="over the limit"):
        read(dump(tmp_path, {"segments": [], "device_traces": [[entry("alloc", 1, 1)] * 1001]}))
