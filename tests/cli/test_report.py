import pytest

from tests.trace.logs import OUR_HEADER, our_row, write_log, write_two_library_log


@pytest.fixture
def log(tmp_path):
    return write_two_library_log(tmp_path)


def test_report_prints_the_peak_its_holders_and_the_leaks(cli, log):
    status, out, err = cli("report", log)
    before, leaks = out.split("\nLeaks\n")

    assert (status, err) == (0, "")
    assert "60.0 MiB (62,914,560 bytes)" in before
    assert "30.0 MiB 50.0% 1 cupy prep.py:21 in sort" in " ".join(before.split())
    assert "train.py:7 in load" in leaks
    assert "train.py:30" not in leaks


def test_report_writes_a_page(cli, log, tmp_path):
    assert cli("report", log, "-o", tmp_path / "page.html").status == 0
    assert "prep.py:21 in sort" in (tmp_path / "page.html").read_text()


def test_report_takes_a_device(cli, tmp_path):
    rows = [our_row("allocate", 0x100, size, device=device) for device, size in [(-1, 111), (2, 222)]]
    log = write_log(tmp_path, rows, OUR_HEADER)

    assert "(222 bytes)" in cli("report", log).out
    assert "(111 bytes)" in cli("report", log, "--device", "host").out
    cli("report", log, "--device", 0).fails(1, "no events on device 0")
    cli("report", log, "--device", "gpu").fails(2, "neither a device ordinal nor 'host'")


def test_report_refuses_a_bad_output(cli, log, tmp_path):
    cli("report", log, "-o", tmp_path / "plot.pdf").fails(2, ".html, .png, .svg, .pickle")
    cli("report", log, "-o", tmp_path / "nowhere" / "page.html").fails(1, "No such file or directory")


def test_report_never_overwrites_its_trace(cli, log, tmp_path):
    snapshot = tmp_path / "snapshot.pickle"
    cli("report", log, "-o", snapshot)
    before = snapshot.read_bytes()

    cli("report", snapshot, "-o", snapshot).fails(2, "is the trace itself")
    assert snapshot.read_bytes() == before
