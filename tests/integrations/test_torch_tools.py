"""PyTorch's own tools on the bridge: figures, snapshots, the profiler and private pools under pressure."""

import contextlib
import json
import pickle

import pytest

import cymempool as cm
from tests.integrations.torch_worker import empty, fill, in_worker, needs_torch, values, worker  # noqa: F401
from tests.support import driver
from tests.support.memory import MiB

pytestmark = needs_torch


@contextlib.contextmanager
def history(torch, **options):
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(stacks="python", **options)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def blocks(snapshot):
    return {block["address"]: block for segment in snapshot["segments"] for block in segment["blocks"]}


def actions(snapshot, ptr):
    trace = snapshot["device_traces"][0]
    return [
        entry["action"] for entry in trace if entry.get("addr") == ptr and "segment" not in entry["action"]
    ]


@in_worker
def test_a_snapshot_adds_up_to_the_figures_and_opens_in_the_viewer(torch, pool):
    from torch.cuda import _memory_viz

    def make_weights():
        return empty(torch, 3 * MiB)

    with history(torch), pool.allocate(100 * MiB):
        weights, dropped = make_weights(), empty(torch, 30 * MiB).data_ptr()
        with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):
            inside = empty(torch, 5 * MiB)
        snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
        figures = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    segments = snapshot["segments"]
    assert tuple(sum(each[key] for each in segments) for key in ("allocated_size", "total_size")) == figures
    assert figures[1] < 100 * MiB
    assert "make_weights" in [frame["name"] for frame in blocks(snapshot)[weights.data_ptr()]["frames"]]
    assert blocks(snapshot)[inside.data_ptr()]["state"] == "active_allocated"
    assert actions(snapshot, dropped)[:3] == ["alloc", "free_requested", "free_completed"]
    assert "segment_map" in [entry["action"] for entry in snapshot["device_traces"][0]]
    assert [segment["segment_pool_id"] for segment in private.snapshot()] == [private.id]
    for view in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot, _memory_viz.segment_plot):
        assert view(snapshot)


@in_worker
def test_a_pending_free_is_active_until_its_stream_has_finished(torch, pool):
    side = torch.cuda.Stream()
    with history(torch):
        before, tensor = torch.cuda.memory_stats()["active_bytes.all.current"], empty(torch, 8 * MiB)
        ptr = tensor.data_ptr()
        with driver.Gate(side.cuda_stream):
            tensor.record_stream(side)
            del tensor
            snapshot = torch.cuda.memory._snapshot()

            assert torch.cuda.memory_stats()["active_bytes.all.current"] == before + 8 * MiB
            assert blocks(snapshot)[ptr]["state"] == "active_pending_free"
            assert actions(snapshot, ptr) == ["alloc", "free_requested"]
        side.synchronize()
        torch.cuda.empty_cache()

        assert torch.cuda.memory_stats()["active_bytes.all.current"] == before
        assert actions(torch.cuda.memory._snapshot(), ptr)[-1] == "free_completed"


@pytest.mark.parametrize("neighbours", [0, 1])
@in_worker
def test_empty_cache_is_in_the_history_unless_a_neighbour_keeps_the_page(torch, pool, neighbours):
    with torch.cuda.stream(torch.cuda.Stream()):
        kept = [empty(torch, 8) for _ in range(neighbours)]
    with history(torch, context="all"):
        empty(torch, 48)
        torch.cuda.empty_cache()
        trace = torch.cuda.memory._snapshot()["device_traces"][0]

    callers = [each["frames"][0]["name"] for each in trace if each["action"] == "segment_unmap"]
    assert callers == ([] if kept else ["empty_cache"])


@in_worker
def test_a_span_unmaps_no_live_neighbour_in_the_history(torch, pool):
    with history(torch):
        empty(torch, 160 * MiB)  # Its pages are of 32 MiB.
        tensors = [empty(torch, size * MiB) for size in (16, 60, 8, 60, 16)]
        del tensors[1::2]
        _in_span = empty(torch, 116 * MiB)
        trace = torch.cuda.memory._snapshot()["device_traces"][0]

    unmapped = [(each["addr"], each["size"]) for each in trace if each["action"] == "segment_unmap"]
    assert sum(size for _, size in unmapped) == 96 * MiB  # 48 of each hole; the rest is a new page
    for tensor in tensors:
        assert not any(-tensor.nbytes < tensor.data_ptr() - start < size for start, size in unmapped)


@in_worker
def test_the_history_keeps_its_last_entries(torch, pool):
    with history(torch, max_entries=5):
        kept = [empty(torch, 512 * count) for count in range(1, 20)]
        trace = torch.cuda.memory._snapshot()["device_traces"][0]

    assert [entry["addr"] for entry in trace] == [tensor.data_ptr() for tensor in kept[-5:]]


@in_worker
def test_a_failure_is_counted_once_and_reaches_the_history_and_the_profiler(torch, pool):
    pool.limit = 64 * MiB
    torch.cuda.reset_accumulated_memory_stats()
    profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    words = r"Tried to allocate 100\.00 MiB\. GPU 0 has a total capacity of"
    with history(torch), profiler:
        with pytest.raises(torch.OutOfMemoryError, match=words):
            empty(torch, 100 * MiB)
        last = torch.cuda.memory._snapshot()["device_traces"][0][-1]

    assert (last["action"], last["size"]) == ("oom", 100 * MiB)
    assert "test_torch_tools" in json.dumps(last["frames"])
    assert "[OutOfMemory]" in [event.name() for event in profiler.kineto_results.events()]
    assert [torch.cuda.memory_stats()[key] for key in ("num_ooms", "num_alloc_retries")] == [1, 1]


@in_worker
def test_a_private_pool_gives_up_idle_segments_and_keeps_its_tensors(torch, pool):
    pool.limit, private = 512 * MiB, torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        kept = empty(torch, MiB)
        fill(torch, kept, 5)
        empty(torch, 200 * MiB)
        fill(torch, empty(torch, 400 * MiB), 6)
        assert private.use_count() == 2
    pool.allocate(450 * MiB).close()

    assert values(kept) == {5}
    assert [(each["total_size"], each["segment_pool_id"]) for each in private.snapshot()] == [
        (2 * MiB, private.id)
    ]
    del kept, private
    torch.cuda.empty_cache()
    assert pool.stats().used == 0


@in_worker
def test_a_graphs_pool_gives_up_nothing_while_the_graph_lives(torch, pool):
    pool.limit, graph = 512 * MiB, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill(torch, empty(torch, 300 * MiB), 1)

    with pytest.raises(torch.OutOfMemoryError):
        empty(torch, 300 * MiB)
    del graph
    assert empty(torch, 300 * MiB).data_ptr()


@in_worker
def test_use_on_oom_lends_the_rest_of_a_segment(torch, pool):
    pool.limit, private = 64 * MiB, torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(private):
        empty(torch, 60 * MiB)
        kept = empty(torch, 10 * MiB)

    assert empty(torch, 40 * MiB).data_ptr() == kept.data_ptr() + 10 * MiB
    with pytest.raises(torch.OutOfMemoryError):
        empty(torch, 55 * MiB)


@in_worker
def test_caching_can_be_turned_off_for_a_while(torch, pool):
    pooled = empty(torch, MiB)
    torch.cuda.caching_allocator_enable(False)
    try:
        uncached = empty(torch, MiB)
        del pooled
    finally:
        torch.cuda.caching_allocator_enable(True)

    assert (pool.stats().used, cm.memory_type_of(ptr := uncached.data_ptr())) == (0, "cuda")
    del uncached
    assert cm.memory_type_of(ptr) == "host"
