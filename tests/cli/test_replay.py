import pytest

import cymempool as cm
from cymempool._cli import replay
from cymempool._driver.features import usable_features
from tests.trace.logs import MIB, OUR_HEADER, our_row, rmm_row, write_log, write_two_library_log


@pytest.fixture
def log(tmp_path):
    return write_two_library_log(tmp_path)


def test_json_has_one_object_for_each_allocator(cli, log):
    arena, plain = cli("replay", log, "-m", "host-arena,host", "--json").objects

    assert (arena["allocator"], plain.pop("allocator")) == ("host-arena", "host")
    assert plain.pop("ns_per_event") > 0
    assert plain.pop("peak_reserved") >= 60 * MIB
    assert plain == {"events": 6, "peak_used": 60 * MIB, "unmatched_frees": 0, "leaked": 1}


def test_the_table_compares_allocators(cli, log):
    status, out, err = cli("replay", log, "-m", "host-arena, host")

    assert (status, err) == (0, "")
    assert "6 events, 0 unmatched frees, 1 leaked; peak live 60.0 MiB (62,914,560 bytes)" in out
    assert "failed when recorded, and are skipped: 1" in out
    assert [line.split()[0] for line in out.splitlines()[-3:]] == ["Allocator", "host-arena", "host"]


def test_with_no_gpu_the_sample_replays_on_the_host_and_says_so(cli, monkeypatch):
    monkeypatch.setattr(replay, "device_count", lambda: 0)
    outcome = cli("replay", "--json")
    (result,) = outcome.objects

    assert (result["allocator"], result["events"], result["unmatched_frees"]) == ("host-arena", 20_000, 0)
    assert "no GPU found" in outcome.err


@pytest.mark.gpu
def test_with_a_gpu_the_default_is_its_arena(cli, log):
    assert cli("replay", log, "--json").objects[0]["allocator"] == "cuda-arena"
    for limit in ([], ["--limit", "1GiB"]):
        cli("replay", log, "--device", cm.device_count(), *limit).fails(1, f"no device {cm.device_count()}")


def test_a_block_larger_than_ram_replays_on_the_host(cli, tmp_path):
    log = write_log(tmp_path, [rmm_row("allocate", 0x100, 300 << 30)])
    assert cli("replay", log, "-m", "host-arena", "--json").objects[0]["peak_used"] == 300 << 30


def test_a_failed_replay_says_what_was_live(cli, log):
    outcome = cli("replay", log, "-m", "host-arena", "--limit", "50MiB")
    outcome.fails(1, "under a limit of 50.0 MiB: it could not allocate 20.0 MiB at event 3")
    assert "40.0 MiB in 2 blocks, led by 30.0 MiB by cupy at prep.py:21 in sort" in outcome.err


@pytest.mark.gpu
def test_a_driver_pool_takes_a_limit(cli, log):
    if "pool-limit" not in usable_features():
        pytest.skip("the header or the driver lacks pools with a limit")
    (result,) = cli("replay", log, "-m", "cuda-pool", "--limit", "256MiB", "--json").objects

    assert (result["limit"], result["peak_used"]) == (256 * MIB, 60 * MIB)
    cli("replay", log, "-m", "cuda-pool", "--limit", "50MiB").fails(1, "under a limit of 50.0 MiB")


def test_a_percentage_on_the_host_is_of_the_recorded_device(cli, log, tmp_path):
    assert cli("replay", log, "-m", "host-arena", "--limit", "25%", "--json").objects[0]["limit"] == 256 * MIB
    without_capacity = write_log(tmp_path, [rmm_row("allocate", 0x100, 1)])
    cli("replay", without_capacity, "-m", "host-arena", "--limit", "25%").fails(2, "give the limit as a size")


def test_the_limit_that_is_printed_completes_and_one_mib_less_does_not(cli):
    limit = cli("replay", "-m", "host-arena", "--find-limit").out.split()[-1]
    assert cli("replay", "-m", "host-arena", "--limit", limit).status == 0
    less = f"{int(limit.removesuffix('MiB')) - 1}MiB"
    cli("replay", "-m", "host-arena", "--limit", less).fails(1, "ran out of memory")


def test_device_picks_the_events_of_one_device(cli, tmp_path):
    rows = [our_row("allocate", 0x100, size, device=device) for device, size in [(0, 111), (5, 222)]]
    log = write_log(tmp_path, rows, OUR_HEADER)
    assert cli("replay", log, "-m", "host-arena", "--json").objects[0]["peak_used"] == 222
    assert cli("replay", log, "-m", "host-arena", "--json", "--device", 0).objects[0]["peak_used"] == 111


def test_host_events_are_not_taken_from_a_gpu(cli, log):
    cli("replay", log, "-m", "host-arena", "--device", "host").fails(1, "no events on the host")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "host,best"], "no allocator 'best'; there are "),
        (["--limit", "lots"], "'lots' is not a size"),
        (["--limit", "1GiB", "--find-limit"], "not allowed with"),
        (["-m", "host-arena,host", "--limit", "1GiB"], "'host' takes no limit"),
        (["-m", "host", "--find-limit"], "'host' takes no limit"),
        (["--device", "-2"], "neither a device ordinal"),
    ],
)
def test_wrong_calls(cli, log, arguments, message):
    cli("replay", log, *arguments).fails(2, message)


def test_bad_files(cli, tmp_path):
    cli("replay", tmp_path / "missing.csv").fails(1, "missing.csv: No such file or directory")
    cli("replay", tmp_path).fails(1, "Is a directory")
    log = write_log(tmp_path, [rmm_row("allocate", 0x100, 1), rmm_row("allocate", 0x200, "big")])
    cli("replay", log).fails(1, "log.csv: line 3: Size 'big'")
