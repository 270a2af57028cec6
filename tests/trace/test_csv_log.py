import gzip
import os
from pathlib import Path

import pytest

from cymempool._trace import csv_log
from cymempool._trace.read import SAMPLE, read_traces
from cymempool._trace.trace import TraceError
from tests.trace.logs import OUR_HEADER, RMM_HEADER, our_row, read, rmm_row, write_log

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "traces"

CLEAN = f"""{RMM_HEADER}
7,09:00:00.000000,allocate,0x7f00,1536000,0
7,09:00:00.500000,allocate,0x8f00,256,0x55aa
8,09:00:01.000000,free,0x7f00,1536000,0
7,09:00:02.000000,allocate failure,(nil),4096,0
"""


@pytest.mark.parametrize(
    ("name", "events", "peak"),
    [
        ("gpt2_train", 69_621, 24_712_356_640),
        ("resnet_train", 23_751, 6_159_268_016),
        ("llama_generate", 120_273, 820_676_121),
        ("cupy_tables", 18_042, 3_003_014_574),
        ("two_towers_train", 25_930, 4_680_524_164),
        ("checkpoint_train", 44_293, 5_675_145_168),
        ("experts_train", 49_384, 8_833_486_960),
        ("threads_serve", 49_979, 3_460_818_984),
        ("growing_tensors", 3_704, 5_051_944_968),
    ],
)
def test_workloads_have_their_recorded_peaks(name, events, peak):
    trace = read(WORKLOADS / f"{name}.csv.gz")
    assert (trace.event_count, trace.peak_used, trace.unmatched_frees) == (events, peak, 0)


def test_the_sample_is_whole():
    trace = read(SAMPLE)
    assert (trace.event_count, trace.unmatched_frees, trace.notes) == (20_000, 0, [])


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


RESAVED = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "capitals": str.upper,
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "title": lambda text: "Memory log, run 4\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n  \n,,,,,\n"),
    "no last newline": str.rstrip,
    "reversed columns": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "another column": each_line(lambda line: f"remark,{line},"),
    "thousands commas": lambda text: text.replace("1536000", '"1,536,000"'),
    "thousands points": lambda text: text.replace("1536000", "1.536.000").replace("4096", "4.096"),
    "thousands spaces": lambda text: text.replace("1536000", "1\u00a0536\u00a0000"),
    "decimals": lambda text: text.replace("256", "256.00").replace(",0\n", ",0.0\n"),
    "exponent with every digit": lambda text: text.replace("4096", "4.096E+03"),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_resaved_log_reads_the_same(tmp_path, resave):
    path = tmp_path / "log.csv"
    path.write_bytes(resave(CLEAN).encode())
    trace = read(path)
    assert trace.events[["size", "pointer", "stream", "time"]].tolist() == [
        (1536000, 0x7F00, 0, 0.0),
        (256, 0x8F00, 1, 0.5),
        (1536000, 0x7F00, 0, 1.0),
        (4096, 0, 0, 2.0),
    ]
    assert (trace.peak_used, trace.leaked, trace.notes) == (1536256, 1, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("256", "2.47124E+10", "line 3: Size '2.47124E.10' has lost digits"),
        ("256", "256.000", "line 3: Size '256.000' may mean 256 or 256000"),
        ("256", "-256", "line 3: Size '-256' is not a whole number"),
        ("256", "2.5", "line 3: Size '2.5' is not a whole number"),
        ("256", "", "line 3: Size '' is not a whole number"),
        ("256", "9" * 25, "line 3: Size .* is not a whole number"),
        ("256", str(2**63 - 1), "line 3: the sizes add up to more"),
        ("256", "1,256", "line 3: the header has 6 cells and this row has 7"),
        (",256,0x55aa", "", "line 3: the header has 6 cells and this row has 4"),
        ("0x8f00", "0x8g00", "line 3: Pointer '0x8g00' is not a hexadecimal address"),
        ("0x8f00", "1.39E+14", "line 3: Pointer '1.39E.14' is not a hexadecimal address"),
        ("0x55aa", "main", "line 3: Stream 'main' is not"),
        (",free,", ",release,", "line 4: Action 'release' is not"),
        ("Pointer", "Address", "line 1: the header has no Pointer column"),
        ("Time", "Size", "line 1: the header has more than one Size column"),
        (RMM_HEADER, "", "no header such as"),
        (CLEAN, "", "the file is empty"),
        (CLEAN, RMM_HEADER, "holds no events"),
    ],
)
def test_a_bad_log_is_refused_with_its_line(tmp_path, old, new, message):
    path = tmp_path / "log.csv"
    path.write_text(CLEAN.replace(old, new))
    with pytest.raises(TraceError, match=f"log.csv: .*{message}"):
        read(path)


def test_utf16_is_refused_naming_the_encoding(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(CLEAN, encoding="utf-16")
    with pytest.raises(TraceError, match="UTF-8"):
        read(path)


def test_a_log_cut_anywhere_in_its_last_row_keeps_the_rows_before(tmp_path):
    whole = write_log(tmp_path, [our_row("allocate", 0x100, 5)], OUR_HEADER).read_text()
    last = our_row("allocate", 0x200, 123456, "cupy", "a,b.py:1 in f")
    for length in range(1, len(last)):
        (tmp_path / "cut.csv").write_text(whole + last[:length])
        trace = read(tmp_path / "cut.csv")
        assert trace.peak_used == 5
        assert trace.notes == ["line 3 is cut short, as when a job is killed, and was left out"]


def test_a_bad_value_in_a_whole_last_row_is_not_taken_for_a_cut(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace("4096", "many").rstrip())
    with pytest.raises(TraceError, match="line 5: Size 'many'"):
        read(tmp_path / "log.csv")


def test_gzip_is_told_by_content_and_damage_is_named(tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(gzip.compress(CLEAN.encode()))
    assert read(path).peak_used == 1536256
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(TraceError, match="gzip data is damaged or cut short"):
        read(path)


@pytest.mark.parametrize(
    ("limit", "filler", "message"),
    [
        ("MAX_BYTES", " " * 99 + "\n", "GiB, uncompressed"),
        ("MAX_LINES", "\n", "lines"),
        ("MAX_BYTES", "x", "a line"),
    ],
    ids=["bytes", "lines", "one line"],
)
def test_limits_cover_what_gzip_expands_to(tmp_path, monkeypatch, limit, filler, message):
    monkeypatch.setattr(csv_log, limit, 100_000)
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress((CLEAN + filler * (2_000_000 // len(filler))).encode()))
    assert path.stat().st_size < 100_000
    with pytest.raises(TraceError, match=message):
        read(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    path = write_log(tmp_path, [rmm_row("allocate", 0x100, 1)])
    os.truncate(path, csv_log.MAX_BYTES + 1)
    with pytest.raises(TraceError, match="the file is over the limit of 4 GiB"):
        read(path)


def test_a_trace_may_start_mid_run_and_reuse_addresses(tmp_path):
    rows = [
        rmm_row("free", 0x900, 999),
        rmm_row("allocate", 0x100, 10, thread=1),
        rmm_row("free", 0x100, 77, thread=2),  # The allocation's size is the one that counts.
        rmm_row("allocate", 0x100, 20),
        rmm_row("allocate", 0x100, 25),
        rmm_row("allocate", 0, 0),
        rmm_row("free", 0, 0),
        rmm_row("allocate failure", 0, 2**64 - 1),
    ]
    trace = read(write_log(tmp_path, rows))
    assert (trace.event_count, trace.peak_used, trace.unmatched_frees, trace.leaked) == (8, 25, 1, 1)
    assert "allocated again with no free in between: 1" in trace.notes[0]


def test_the_per_thread_stream_differs_by_thread(tmp_path):
    streams = [("0", 1), ("0x0", 2), ("0x2", 1), ("0x2", 2), ("0x2", 1)]
    rows = [rmm_row("allocate", 0x100 + i, 1, *stream) for i, stream in enumerate(streams)]
    assert read(write_log(tmp_path, rows)).events["stream"].tolist() == [0, 0, 1, 2, 1]


def test_too_many_streams_are_refused(tmp_path):
    rows = [rmm_row("free", 0x100, 1, hex(16 + stream)) for stream in range(65_537)]
    with pytest.raises(TraceError, match="line 65538: more than 65,536 streams"):
        read(write_log(tmp_path, rows))


def test_time_runs_on_past_midnight(tmp_path):
    times = ["23:59:59.000000", "00:00:01.000000", "00:00:00.999999", "15:00:00.999999", "06:00:00.999999"]
    trace = read(write_log(tmp_path, [rmm_row("free", 1, 1, time=time) for time in times]))
    assert trace.events["time"].tolist() == pytest.approx([0, 2, 2, 2 + 15 * 3600, 2 + 30 * 3600])


def test_times_that_a_spreadsheet_shortened_are_given_up_openly(tmp_path):
    trace = read(
        write_log(tmp_path, [rmm_row("allocate", pointer, 4, time="05:07.1") for pointer in (8, 16)])
    )
    assert (trace.peak_used, trace.timed, trace.events["time"].tolist()) == (8, False, [0, 1])
    assert "line 2 has no time" in trace.notes[0]


def test_devices_are_kept_apart(tmp_path):
    rows = [our_row("allocate", 0x100, size, device=device) for device, size in [(-1, 900), (0, 10), (3, 20)]]
    path = write_log(tmp_path, rows, OUR_HEADER)
    assert {trace.device: trace.peak_used for trace in read_traces(path)} == {-1: 900, 0: 10, 3: 20}
    assert read(path).device == 3
    assert "also covers the host (peak 900 B), device 0 (peak 10 B)" in read(path).notes[0]
    assert read(path, 0).peak_used == 10
    with pytest.raises(TraceError, match="no events on device 1, only on the host"):
        read(path, 1)


def test_reserved_bytes_add_up_over_the_allocators_still_in_use(tmp_path):
    rows = [
        our_row("allocate", 0x100, 1, allocator=1, reserved=100),
        our_row("free", 0x100, 1, allocator=1, reserved=100),
        our_row("allocate", 0x200, 1, allocator=2, reserved=30),
        our_row("allocate", 0x100, 1, allocator=1, reserved=100),
        our_row("free", 0x100, 1, allocator=1, reserved=100),
        our_row("allocate", 0x300, 1, allocator=3, reserved=5),
    ]
    trace = read(write_log(tmp_path, rows, OUR_HEADER))
    assert trace.events["reserved"].tolist() == [100, 100, 130, 130, 130, 35]


def test_a_later_format_is_refused_by_name(tmp_path):
    path = write_log(tmp_path, [our_row("remap", 0x100, 1)[:-1] + "2"], OUR_HEADER)
    with pytest.raises(TraceError, match=r"line 2: CymempoolFormat '2' is not format 1.*upgrade cymempool"):
        read(path)


def test_rows_that_were_sorted_are_noted_but_threads_that_race_are_not(tmp_path):
    def notes(*moments):
        rows = [rmm_row("free", 1, 1, thread=thread, time=f"10:00:{time}") for thread, time in moments]
        return read(write_log(tmp_path, rows)).notes

    assert notes((1, "00.000200"), (2, "00.000100"), (1, "00.000300")) == []
    assert "time runs backwards at line 3" in notes((1, "00.000200"), (1, "00.000100"), (1, "00.000050"))[0]
    assert "time runs backwards at line 4" in notes((1, "00"), (1, "09"), (2, "01"))[0]
