"""The C table, through a Cython extension that is built against the installed package alone."""

import importlib.util
import subprocess
import sys
import sysconfig
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import MiB, foreign_stream, on_new_thread, reserved_after_trim

OK, OUT_OF_MEMORY, INVALID_ARGUMENT, UNKNOWN_POINTER, CLOSED = 0, -1, -2, -3, -4


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer")
    source, library = folder / "consumer.c", folder / "consumer.so"
    pyx = Path(__file__).with_name("consumer.pyx")
    ours, pythons = f"-I{cm.get_include()}", f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        [sys.executable, "-m", "cython", "-3", "--module-name", "consumer", ours, pyx, "-o", source],
        check=True,
        cwd=folder,
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-MD", ours, pythons, source, "-o", library], check=True)
    assert "cuda.h" not in library.with_suffix(".d").read_text()
    spec = importlib.util.spec_from_file_location("consumer", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_it_allocates_with_no_gil_and_no_context(consumer, allocator):
    table = consumer.Table(allocator.c_table())
    status, ptr = on_new_thread(lambda: table.allocate(1000, alignment=4096))
    assert (status, ptr % 4096, allocator.stats().used) == (OK, 0, 1000)
    assert table.header() == (1, allocator.device, 0 if allocator.device == cm.HOST else 1)

    assert on_new_thread(lambda: table.deallocate(ptr, size=123456789)) == OK  # the size is not trusted
    assert allocator.stats().used == 0


def test_failures_are_status_codes(consumer):
    arena = cm.Arena(cm.HOST, limit=2 * MiB)
    table = consumer.Table(arena.c_table())

    assert table.allocate(0) == (OK, 0)
    assert table.deallocate(0) == OK
    assert table.allocate(3 * MiB) == table.allocate(2**64 - 1) == (OUT_OF_MEMORY, 0)
    assert table.allocate(8, alignment=0) == table.allocate(8, alignment=24) == (INVALID_ARGUMENT, 0)
    assert table.allocate(8, consumer.ALLOCATION_STREAM) == (INVALID_ARGUMENT, 0)
    assert table.deallocate(4096) == table.record_stream(4096, 0) == UNKNOWN_POINTER
    arena.close()
    assert table.allocate(8) == (CLOSED, 0)


def test_its_pointers_are_the_allocators_raw_ones(consumer):
    arena = cm.Arena(cm.HOST)
    table = consumer.Table(arena.c_table())
    arena.deallocate_raw(table.allocate(8)[1])

    assert table.deallocate(arena.allocate_raw(8), consumer.ALLOCATION_STREAM) == OK
    assert (arena.stats().total_count, arena.stats().live_count) == (2, 0)


def test_the_capsule_keeps_the_allocator_alive():
    arena = cm.Arena(cm.HOST)
    capsule, reference = arena.c_table(), weakref.ref(arena)
    del arena
    assert reference() is not None

    del capsule
    assert reference() is None


def test_threads_share_it_with_no_gil_between_them(consumer):
    arena = cm.Arena(cm.HOST, limit=16 * MiB)
    table = consumer.Table(arena.c_table())
    with ThreadPoolExecutor(8) as threads:
        faults = list(threads.map(lambda mark: table.churn(0, mark << 8, 50_000), range(8)))

    assert faults == [0] * 8
    assert (arena.stats().total_count, reserved_after_trim(arena)) == (400_000, 0)


def test_it_honours_raw_streams(consumer, any_stream):
    arena = cm.Arena(0)
    table = consumer.Table(arena.c_table())
    with foreign_stream() as reader, driver.Gate(reader):
        _, ptr = table.allocate(2 * MiB, any_stream.handle)
        assert table.record_stream(ptr, reader.handle) == table.deallocate(ptr, any_stream.handle) == OK
        assert reserved_after_trim(arena) == 2 * MiB
        finished = reader.record()
    finished.synchronize()

    assert reserved_after_trim(arena) == 0


@pytest.mark.gpu
def test_the_allocations_stream_may_be_dead_when_the_free_names_another(consumer):
    arena = cm.Arena(0)
    table = consumer.Table(arena.c_table())
    with foreign_stream() as dead:
        gate = driver.Gate(dead)
        table.deallocate(table.allocate(2 * MiB, dead.handle)[1], dead.handle)  # the previous owner
        _, ptr = table.allocate(2 * MiB, dead.handle)
        finished = dead.record()

    assert table.deallocate(ptr, consumer.SYNC) == OK
    assert reserved_after_trim(arena) == 2 * MiB
    gate.open()
    finished.synchronize()
    assert reserved_after_trim(arena) == 0
