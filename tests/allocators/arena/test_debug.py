import ctypes
import inspect
import os

import pytest

import cymempool as cm
from tests.support import driver
from tests.support.memory import fill
from tests.support.processes import finish, start_python


@pytest.fixture(params=[cm.HOST, pytest.param(0, marks=pytest.mark.gpu)])
def arena(request):
    return cm.Arena(request.param, debug=True)


def write(arena, ptr, size):
    if arena.device == cm.HOST:
        ctypes.memset(ptr, 1, size)
    else:
        driver.fill(ptr, size, 1, driver.LEGACY)
        driver.synchronize(driver.LEGACY)


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize("alignment", [256, 4096])
@pytest.mark.parametrize(
    ("offset", "where"),
    [(-1, "before the start"), (-256, "before the start"), (1000, "past the end"), (1255, "past the end")],
)
def test_one_stray_byte_is_reported_at_the_free(arena, capfd, offset, where, alignment):
    buffer, site = arena.allocate(1000, alignment=alignment), this_line()
    ptr = buffer.ptr
    write(arena, ptr + offset, 1)
    buffer.close()

    assert f"{where} of the 1000 bytes at {ptr:#x}, allocated at {site}" in capfd.readouterr().err
    assert arena.overruns() == [(ptr, 1000, site)]


def test_writing_every_byte_of_a_buffer_is_no_overrun(arena, capfd):
    for size in (1, 256, 1000):
        with arena.allocate(size) as buffer:
            write(arena, buffer.ptr, size)

    assert (arena.overruns(), capfd.readouterr().err) == ([], "")


@pytest.mark.gpu
def test_guards_are_checked_after_the_work_queued_before_the_free(capfd):
    arena, stream = cm.Arena(0, debug=True), cm.Stream(0)
    with driver.Gate(stream):
        with arena.allocate(1000, stream) as buffer:
            fill(buffer, 1)
            driver.fill(buffer.ptr + 1000, 1, 1, stream)
        assert arena.overruns() == arena.leaks() == []
    stream.synchronize()

    assert len(arena.overruns()) == 1
    assert "past the end" in capfd.readouterr().err


def test_freed_memory_is_poisoned(arena):
    with arena.allocate(1000) as buffer:
        ptr = buffer.ptr
        write(arena, ptr, 1000)

    after = ctypes.string_at(ptr, 1000) if arena.device == cm.HOST else driver.read(ptr, 1000, driver.LEGACY)
    assert after == b"\xff" * 1000


def test_leaks_name_their_lines(arena):
    kept, first = cm.ExecutionContext(pool=arena).allocate(10), this_line()
    arena.allocate(20).close()
    ptr, second = arena.allocate_raw(30), this_line()

    assert arena.leaks() == [(kept.ptr, 10, first), (ptr, 30, second)]
    arena.deallocate_raw(ptr)


def test_the_lists_need_debug_mode():
    with pytest.raises(ValueError, match="debug=True"):
        cm.Arena(cm.HOST).leaks()


def test_the_environment_turns_it_on_and_leaks_are_listed_at_exit():
    source = """
        arena = cm.Arena(cm.HOST)
        held = [arena.allocate(1024) for _ in range(3)]
        cm.Arena(cm.HOST).allocate_raw(5)
    """
    _, errors = finish(start_python(source, env=os.environ | {"CYMEMPOOL_DEBUG": "1"}), quiet=False)

    assert errors.splitlines() == [
        "cymempool: never freed: 5 B in 1 allocation from <string>:6",
        "cymempool: never freed: 3.0 KiB in 3 allocations from <string>:5",
    ]
