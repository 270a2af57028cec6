"""Small traces for the tests."""

from pathlib import Path

from cymempool._trace.read import choose_trace, read_traces

DATA = Path(__file__).with_name("data")
RMM_HEADER = "Thread,Time,Action,Pointer,Size,Stream"
OUR_HEADER = RMM_HEADER + ",Library,Device,Reserved,Capacity,Site,Allocator,CymempoolFormat"
MIB = 1 << 20


def rmm_row(action, pointer, size, stream="0", thread=1, time="10:00:00.000000"):
    return f"{thread},{time},{action},{pointer:#x},{size},{stream}"


def our_row(action, pointer, size, library="", site="", device=0, reserved=0, allocator=1, **rmm):
    rest = f'"{library}",{device},{reserved},{1024 * MIB},"{site}",{allocator:#x},1'
    return f"{rmm_row(action, pointer, size, **rmm)},{rest}"


def write_log(folder, rows, header=RMM_HEADER):
    path = folder / "log.csv"
    path.write_text("\n".join([header, *rows, ""]), encoding="utf-8")
    return path


def read(path, device=None):
    return choose_trace(read_traces(path), device)


def write_two_library_log(folder):
    """Peak 60 MiB at event 3; a 900 MiB request fails beside 30 MiB; 10 MiB leak."""
    rows = [
        ("allocate", 0x1000_0000, 10, "torch", "train.py:7 in load", 16),
        ("allocate", 0x2000_0000, 30, "cupy", "prep.py:21 in sort", 48),
        ("allocate", 0x3000_0000, 20, "torch", "train.py:30 in step", 64),
        ("free", 0x2000_0000, 30, "cupy", "", 64),
        ("allocate failure", 0, 900, "cupy", "prep.py:40 in join", 64),
        ("free", 0x3000_0000, 20, "torch", "", 64),
    ]
    lines = [
        our_row(action, pointer, size * MIB, library, site, reserved=reserved * MIB, time=f"10:00:0{second}")
        for second, (action, pointer, size, library, site, reserved) in enumerate(rows)
    ]
    return write_log(folder, lines, OUR_HEADER)
