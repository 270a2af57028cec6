"""What only the hooks of RMM's bridge do. They need no RMM. `test_every_library.py` has the rest."""

import ctypes
import weakref

import pytest

import cymempool as cm
from tests.integrations import rmm_hooks
from tests.integrations.libraries import OwnedStream, RmmBridgeHooks, each
from tests.support import driver
from tests.support.memory import MiB
from tests.support.processes import compile_c

pytestmark = each([pytest.param(RmmBridgeHooks, marks=pytest.mark.gpu)])

DEFAULT = OwnedStream(0)
ON_A_C_THREAD = """
#include <pthread.h>
#include <stddef.h>
typedef int (*Allocate)(int, size_t, size_t, void *, int, void **, char *);
struct Call { Allocate allocate; size_t size; void **ptr; char *error; int code; };
static void *run(void *argument) {
    struct Call *call = argument;
    call->code = call->allocate(0, call->size, 256, NULL, 0, call->ptr, call->error);
    return NULL;
}
int on_a_c_thread(Allocate allocate, size_t size, void **ptr, char *error) {
    struct Call call = {allocate, size, ptr, error, -1};
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, &call) == 0) pthread_join(thread, NULL);
    return call.code;
}
"""
WHILE_RAISING = """
extern void *PyExc_KeyError;
void PyErr_SetString(void *, const char *);
void free_while_raising(int (*deallocate)(int, void *, void *, char *), void *ptr) {
    char error[2048];
    PyErr_SetString(PyExc_KeyError, "in flight");
    deallocate(0, ptr, 0, error);
}
"""


def compiled(source, folder):
    return str(compile_c(source, folder / "caller.so", "-shared", "-fPIC", "-pthread"))


@pytest.fixture
def resource(library):
    return library.blocks[0]


@pytest.fixture(scope="module")
def allocate_on_a_c_thread(tmp_path_factory):
    call = ctypes.CDLL(compiled(ON_A_C_THREAD, tmp_path_factory.mktemp("thread"))).on_a_c_thread

    def allocate(size):
        ptr, error = ctypes.c_void_p(), ctypes.create_string_buffer(rmm_hooks.ERROR_SIZE)
        code = call(rmm_hooks.table.allocate, ctypes.c_size_t(size), ctypes.byref(ptr), error)
        return code, ptr.value, error.value.decode()

    return allocate


def test_a_thread_that_python_does_not_know_reaches_the_handler(library, resource, allocate_on_a_c_thread):
    held, asked = [], []

    def spill(size):
        asked.append(size)
        return bool(held) and not held.clear()

    cm.set_device_pool(0, cm.Arena(0, limit=8 * MiB, on_out_of_memory=spill))
    held.append(library.array(6 * MiB, DEFAULT))

    code, ptr, _ = allocate_on_a_c_thread(5 * MiB)
    refusal, nothing, message = allocate_on_a_c_thread(4 * MiB)
    resource.deallocate(ptr, 5 * MiB, DEFAULT)

    assert (code, refusal, nothing) == (rmm_hooks.OK, rmm_hooks.OUT_OF_MEMORY, None)
    assert asked == [5 * MiB, 4 * MiB]
    assert "cannot allocate 4.0 MiB on device 0" in message
    assert "held by rmm 5.0 MiB" in message


def test_a_handlers_exception_is_named(library, resource):
    cm.set_device_pool(0, cm.Arena(0, limit=2 * MiB, on_out_of_memory=lambda size: {}["spilled"]))

    with pytest.raises(RuntimeError, match="KeyError: 'spilled'"):
        resource.allocate(4 * MiB, DEFAULT)


@pytest.mark.parametrize("alignment", [1, 256, 1 << 16])
def test_a_block_has_the_alignment_asked_for_and_at_least_rmms(resource, alignment):
    addresses = [resource.allocate(1, DEFAULT, alignment) for _ in range(3)]
    for address in addresses:
        resource.deallocate(address, 1, DEFAULT)

    assert [address % max(alignment, 256) for address in addresses] == [0, 0, 0]


@pytest.mark.parametrize("alignment", [0, 384, 1 << 31])
def test_a_bad_alignment_is_refused(resource, alignment):
    with pytest.raises(RuntimeError, match=f"alignment {alignment} is no power of two"):
        resource.allocate(1, DEFAULT, alignment)


def test_nothing_is_null_and_too_much_is_out_of_memory(resource):
    assert resource.allocate(0, DEFAULT) == 0
    resource.deallocate(0, 0, DEFAULT)
    with pytest.raises(MemoryError, match="ask for less"):
        resource.allocate(2**64 - 1, DEFAULT)


def test_a_synchronous_allocation_takes_no_block_that_the_default_stream_still_uses(resource):
    first = resource.allocate(MiB, DEFAULT)

    with driver.Gate(driver.LEGACY):
        resource.deallocate(first, MiB, DEFAULT)
        second = resource.allocate(MiB, None)
    resource.deallocate(second, MiB, DEFAULT)

    assert second != first


def test_a_second_free_is_refused(library, resource):
    kept = library.array(MiB, DEFAULT)
    address = resource.allocate(2 * MiB, DEFAULT)
    resource.deallocate(address, 1, DEFAULT)

    with pytest.raises(RuntimeError, match="already been freed"):
        resource.deallocate(address, 1, DEFAULT)
    assert cm.get_device_pool(0).stats().used == MiB
    del kept


@pytest.mark.multi_gpu
def test_another_devices_stream_or_resource_is_refused_and_the_block_stays(library, resource):
    address, elsewhere = resource.allocate(MiB, DEFAULT), cm.Stream(1)

    with pytest.raises(RuntimeError, match="device 1"):
        resource.allocate(MiB, elsewhere)
    with pytest.raises(RuntimeError, match="cannot be used on device 0"):
        resource.deallocate(address, MiB, elsewhere)
    with pytest.raises(RuntimeError, match="did not come from this"):
        library.blocks[1].deallocate(address, MiB, DEFAULT)

    assert cm.get_device_pool(0).stats().used == MiB
    resource.deallocate(address, MiB, DEFAULT)
    assert cm.get_device_pool(0).stats().used == 0


def test_a_debug_arena_learns_the_line_that_allocated(resource):
    cm.set_device_pool(0, pool := cm.Arena(0, debug=True))

    address = resource.allocate(1000, DEFAULT)
    [(_, _, site)] = pool.leaks()
    resource.deallocate(address, 1000, DEFAULT)

    assert str(site).startswith(f"{rmm_hooks.__file__}:")


@pytest.mark.parametrize("stream_ordered", [False, True])
def test_a_custom_allocator_gets_its_block_back_at_a_free_that_keeps_the_exception_in_flight(
    resource, stream_ordered, tmp_path
):
    free_while_raising = ctypes.PyDLL(compiled(WHILE_RAISING, tmp_path)).free_while_raising
    inner = cm.Arena(0)
    functions = lambda size, *_: inner.allocate_raw(size), lambda ptr, *_: inner.deallocate_raw(ptr)
    cm.set_device_pool(0, cm.CustomAllocator(*functions, device=0, stream_ordered=stream_ordered))
    address = resource.allocate(MiB, DEFAULT)
    driver.synchronize(0)

    with pytest.raises(KeyError, match="in flight"):
        free_while_raising(rmm_hooks.table.deallocate, ctypes.c_void_p(address))

    assert inner.stats().used == 0


def test_a_replaced_pool_lives_until_the_allocation_after_its_last_free(library):
    array = library.array(MiB, DEFAULT)
    earlier = weakref.ref(cm.get_device_pool(0))
    cm.set_device_pool(0, cm.Arena(0))
    library.array(MiB, DEFAULT)
    assert earlier() is not None

    del array
    library.array(MiB, DEFAULT)

    assert earlier() is None
