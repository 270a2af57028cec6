"""Files that RMM and PyTorch wrote on an H100 (data/record_peers.py), against their own figures."""

import json

import pytest

import cymempool as cm
from cymempool._trace.analysis import failures, holdings
from cymempool._trace.replay import replay
from tests.trace.logs import DATA, read

REPORTED = json.loads((DATA / "reported.json").read_text())


@pytest.mark.parametrize("name", REPORTED)
def test_live_bytes_are_those_that_the_library_reported(name):
    trace = read(DATA / name)
    at_end = holdings(trace, len(trace.events) - 1)

    assert trace.peak_used == REPORTED[name]["peak"]
    assert sum(holding.size for holding in at_end) == REPORTED[name]["end"]
    assert (trace.unmatched_frees, trace.timed) == (0, True)
    assert replay(trace, "host-arena", cm.HOST, None, lambda fraction: None).peak_used == trace.peak_used


def test_the_rmm_log_keeps_its_streams_and_its_failure():
    trace = read(DATA / "rmm.csv.gz")
    assert (trace.stream_count, trace.notes) == (3, [])
    assert trace.events["size"][failures(trace)].tolist() == [1 << 40]


@pytest.mark.parametrize("name", ["torch.pickle.gz", "torch_midrun.pickle.gz"])
def test_a_snapshot_gives_reserved_bytes_and_the_programs_own_lines(name):
    trace = read(DATA / name)
    sites = {holding.site for holding in holdings(trace, trace.peak_index) if holding.site}

    assert trace.events["reserved"].max() == REPORTED[name]["peak_reserved"]
    assert any(site.endswith(" in step") for site in sites)
    assert all("record_peers.py:" in site for site in sites)
