import types
import weakref

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support import driver
from tests.support.memory import contents, fill, foreign_stream
from tests.support.processes import compile_c, run_python


class Speaker:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


def test_the_host_stream_needs_no_gpu_and_has_always_finished():
    stream = cm.Stream(cm.HOST)
    stream.wait(cm.Stream(cm.HOST))
    stream.synchronize()

    assert stream.record().query()
    assert stream.device == cm.HOST
    assert stream == cm.Stream.default(cm.HOST) != cm.SYNC


def test_a_bare_integer_is_refused_with_the_way_that_works():
    with pytest.raises(TypeError, match=r"Stream\.from_handle"):
        cm.Arena(cm.HOST).allocate(1, 0)
    with pytest.raises(TypeError, match="__cuda_stream__"):
        cm.Arena(cm.HOST).allocate(1, "default")


@pytest.mark.parametrize(
    ("handle", "error"), [(-1, ValueError), (7, ValueError), (2**64, ValueError), ("1", TypeError)]
)
def test_what_cannot_be_a_handle_is_refused(handle, error):
    with pytest.raises(error, match="handle"):
        cm.Stream.from_handle(handle)


def test_an_event_passes_only_with_the_work_before_it(any_stream):
    with driver.Gate(any_stream):
        event = any_stream.record()
        assert not event.query()
    event.synchronize()

    assert event.query()


def test_synchronize_waits_without_the_gil(any_stream):
    gate = driver.Gate(any_stream).open_after(0.05)  # from a Python thread
    any_stream.synchronize()

    assert gate.is_open


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cm.Stream(0)", "cm.MemPool(0).allocate(8, cm.SYNC)"])
def test_a_stream_is_created_without_the_gil(call, tmp_path):
    """A GPU's driver waits for queued work at about every 40th, and that work may need a Python thread."""
    source = "int PyGILState_Check(void), held = -1; void note(void) { held = PyGILState_Check(); }"
    library = compile_c(source, tmp_path / "hook.so", "-shared", "-fPIC")
    program = f"""
        import ctypes
        hook = ctypes.CDLL({str(library)!r})
        driver.library().simAddHook(b"cuStreamCreate", hook.note)
        {call}
        print(ctypes.c_int.in_dll(hook, "held").value)
    """

    assert run_python(program) == "0\n"


@pytest.mark.gpu
def test_a_python_thread_can_end_the_work_that_a_new_stream_waits_for():
    """In a process of its own, where the driver has yet to make room for that many streams."""
    program = """
        held = cm.Stream(0)
        driver.Gate(held).open_after(0.5)
        print(len({stream.handle for stream in [cm.Stream(0) for _ in range(200)]}))
        held.synchronize()
    """

    assert run_python(program) == "200\n"


@pytest.mark.gpu
@pytest.mark.parametrize("on_event", [False, True])
def test_wait_orders_one_stream_after_another(on_event):
    first, second = cm.Stream(0), cm.Stream(0)
    buffer = cm.Arena(0).allocate(256, first)
    driver.Gate(first).open_after(0.05)
    fill(buffer, 9)

    second.wait(first.record() if on_event else first)

    assert contents(buffer, second) == {9}


@pytest.mark.gpu
def test_the_host_stream_waits_by_blocking():
    stream = cm.Stream(0)
    gate = driver.Gate(stream).open_after(0.05)
    cm.Stream(cm.HOST).wait(stream)

    assert gate.is_open


@pytest.mark.gpu
def test_handles_zero_and_one_are_the_default_stream():
    assert cm.Stream.from_handle(0) == cm.Stream.from_handle(1, device=0) == cm.Stream.default(0)
    assert cm.Stream.default(0).__cuda_stream__() == (0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [Speaker, lambda handle: types.SimpleNamespace(cuda_stream=handle)])
def test_other_libraries_streams_are_accepted(wrap):
    with foreign_stream() as stream, cm.Arena(0).allocate(1, wrap(stream.handle)) as buffer:
        assert (buffer.stream.handle, buffer.stream.device) == (stream.handle, 0)


@pytest.mark.gpu
def test_a_stream_object_is_held_while_its_allocations_live():
    arena = cm.Arena(0)
    with foreign_stream() as stream:
        speakers = [Speaker(stream.handle) for _ in range(4)]
        buffer, ptr = arena.allocate(1, speakers[0]), arena.allocate_raw(1, speakers[1])
        with foreign_stream() as other:
            speakers[2].handle = speakers[3].handle = other.handle
            buffer.record_stream(speakers[2])
            arena.record_stream_raw(ptr, speakers[3])
            references = [weakref.ref(speaker) for speaker in speakers]
            del speakers
            assert all(reference() for reference in references)

            del buffer
            arena.deallocate_raw(ptr)
    assert not any(reference() for reference in references)


@pytest.mark.multi_gpu
def test_a_handle_knows_its_own_device():
    handle = driver.create_stream(1)
    assert cm.Stream.from_handle(handle).device == 1
    with pytest.raises(cm.DeviceMismatchError):
        cm.Stream.from_handle(handle, device=0)
    driver.destroy_stream(handle)


@pytest.mark.gpu
def test_a_stream_of_another_context_is_refused():
    context = driver.get("cuCtxCreate", 0, 0)
    handle = driver.get("cuStreamCreate", 1)
    driver.get("cuCtxPopCurrent")

    with pytest.raises(cm.UnsupportedError, match="primary context"):
        cm.Stream.from_handle(handle)
    driver.destroy_stream(handle)
    driver.call("cuCtxDestroy", context)


@pytest.mark.simulated
def test_a_stream_is_destroyed_with_its_last_holder():
    before = control.live()["streams"]
    stream = cm.Stream(0)
    borrowed = cm.Stream.from_handle(stream.handle)
    del stream
    assert control.live()["streams"] == before + 1

    del borrowed
    assert control.live()["streams"] == before


@pytest.mark.gpu
def test_waiting_for_a_capturing_stream_is_refused_and_the_capture_survives():
    stream = cm.Stream(0)
    with driver.Capture(stream) as graph, pytest.raises(cm.Error, match="capture"):
        stream.synchronize()

    assert graph.executable
    graph.destroy()
