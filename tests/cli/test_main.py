import contextlib
import os
import pty
import subprocess
import sys

import pytest

import cymempool as cm
from cymempool._trace.read import SAMPLE
from tests.trace.logs import OUR_HEADER, our_row, write_log

COMMAND = [sys.executable, "-m", "cymempool"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required: COMMAND"), (["fly"], "invalid choice"), (["info", "--loud"], "unrecognized arguments")],
)
def test_a_wrong_call_is_one_line(cli, arguments, message):
    cli(*arguments).fails(2, message)


@pytest.mark.parametrize("command", ["info", "replay", "report"])
def test_each_command_has_help(cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: cymempool {command}" in capsys.readouterr().out


def test_info_lists_the_header_the_devices_and_every_allocator(cli):
    status, out, _ = cli("info")
    rows = [line.split() for line in out.splitlines()]

    assert status == 0
    assert f"CUDA {cm.build_info.cuda_version // 1000}." in out
    assert sum(row[:1] == ["Device"] for row in rows) == cm.device_count()
    assert ["host-arena", "host"] in rows
    assert set(cm.allocator_names()) <= {row[0] for row in rows if row}


def test_a_reader_that_has_gone_is_no_error_to_print():
    reading, writing = os.pipe()
    os.close(reading)
    job = subprocess.run([*COMMAND, "report", SAMPLE], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (job.returncode, job.stderr) == (141, b"")


def test_names_survive_an_ascii_terminal(tmp_path):
    log = write_log(tmp_path, [our_row("allocate", 0x100, 1, site="[red]né.py:1 in f")], OUR_HEADER)
    job = subprocess.run(
        [*COMMAND, "report", log], capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert rb"[red]n\xe9.py:1 in f" in job.stdout


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "replay", "-m", "host-arena", "--json"]
    shown = b""
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment) as job:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while block := os.read(screen, 4096):
                shown += block
        os.close(screen)
        assert job.stdout.read().startswith(b'{"allocator"')
    assert b"host-arena" in shown
    assert b"100%" in shown


def test_output_to_a_full_disk_fails_in_one_line():
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    with open("/dev/full", "w") as full:
        job = subprocess.run([*COMMAND, "info"], stdout=full, stderr=subprocess.PIPE, env=buffered)
    assert (job.returncode, job.stderr) == (1, b"cymempool: [Errno 28] No space left on device\n")
