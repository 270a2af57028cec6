import pytest

import cymempool as cm
from cymempool._trace.events import ALLOCATE, FREE
from cymempool._trace.read import SAMPLE
from cymempool._trace.replay import ReplayError, find_limit, replay
from tests.trace.logs import MIB, read, rmm_row, write_log


def quietly(fraction):
    pass


@pytest.mark.gpu
def test_each_event_is_replayed_on_its_own_stream(tmp_path):
    rows = [
        rmm_row("free", 0x900, 4096, "0xa0"),
        rmm_row("allocate", 0x100, 256, "0xa0"),
        rmm_row("allocate", 0x200, 512, "0xb0"),
        rmm_row("allocate failure", 0, 1 << 50, "0xb0"),
        rmm_row("free", 0x100, 256, "0xb0", thread=2),
        rmm_row("allocate", 0x100, 768, "0xa0"),
        rmm_row("free", 0x200, 512, "0xb0"),
    ]
    with cm.record_trace(tmp_path / "replayed.csv"):
        result = replay(read(write_log(tmp_path, rows)), "cuda-arena", 0, None, quietly)

    assert read(tmp_path / "replayed.csv").events[["kind", "size", "stream"]].tolist() == [
        (ALLOCATE, 256, 0),
        (ALLOCATE, 512, 1),
        (FREE, 256, 1),
        (ALLOCATE, 768, 0),
        (FREE, 512, 1),
        (FREE, 768, 0),  # the leak, given back at the end
    ]
    assert (result.events, result.peak_used, result.unmatched_frees, result.leaked) == (7, 1280, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, 720 * MIB])
def test_the_host_arena_gives_the_device_arenas_figures(limit):
    trace = read(SAMPLE)
    host = replay(trace, "host-arena", cm.HOST, limit, quietly)
    device = replay(trace, "cuda-arena", 0, limit, quietly)
    assert (host.peak_used, host.peak_reserved) == (device.peak_used, device.peak_reserved)
    assert host.peak_used == trace.peak_used


def test_the_search_ends_when_no_limit_is_enough(tmp_path):
    trace = read(write_log(tmp_path, [rmm_row("allocate", 0x100, 1 << 62)]))
    with pytest.raises(ReplayError, match="nothing was live"):
        find_limit(trace, "host-arena", cm.HOST, quietly)
