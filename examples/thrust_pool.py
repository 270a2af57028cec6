"""Thrust and libcu++ on a cymempool arena, and their allocators under cymempool. Needs nvcc and a GPU."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import cymempool as cm

CAPSULE_NAME = b"cymempool.allocator"
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def build(folder: Path, architecture: str = "native") -> ctypes.CDLL:
    """Compile thrust_pool.cu into `folder`, and load it."""
    source, output = Path(__file__).with_suffix(".cu"), folder / "thrust_pool.so"
    flags = ["-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC", f"-I{cm.get_include()}"]
    subprocess.run(["nvcc", *flags, str(source), "-o", str(output)], check=True)
    library = ctypes.CDLL(str(output))
    library.sum_of_sevens.argtypes = [ctypes.c_void_p, ctypes.c_long]
    library.sum_of_sevens.restype = ctypes.c_long
    library.round_trip.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
    library.table_of_resource.restype = library.table_of_thrust_allocator.restype = ctypes.c_void_p
    return library


def table_in(capsule: object) -> int:
    """The address of a capsule's table, which is valid while the capsule lives."""
    return int(_get_pointer(capsule, CAPSULE_NAME))


def allocator_of(table: int) -> cm.Allocator:
    """An allocator over the table at this address, which is never freed."""
    return cm.adapt(_new_capsule(table, CAPSULE_NAME, None))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = build(Path(folder))

    arena, stream = cm.Arena(0), cm.Stream(0)
    capsule = arena.c_table()
    print("Thrust's sum:", library.sum_of_sevens(table_in(capsule), 1_000_000))
    print("libcu++ read:", library.round_trip(table_in(capsule), stream.handle, 42))
    print(arena.stats())

    for table in (library.table_of_resource(), library.table_of_thrust_allocator()):
        with allocator_of(table).allocate(1 << 20, stream) as buffer:
            print("From C++:", buffer)


if __name__ == "__main__":
    main()
