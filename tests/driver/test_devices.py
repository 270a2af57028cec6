import pytest

import cymempool as cm
from tests.simdriver import environment
from tests.support import driver
from tests.support.memory import on_new_thread
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu
TAKE_A_DEVICE = [cm.Arena, cm.MemPool, cm.Stream, cm.Stream.default, cm.get_device_pool]


def test_the_count_is_the_drivers():
    assert cm.device_count() == driver.device_count()


@pytest.mark.parametrize("make", TAKE_A_DEVICE)
@pytest.mark.parametrize(
    ("device", "error"),
    [
        (-2, ValueError),
        (99, ValueError),
        (2**70, ValueError),
        ("0", TypeError),
        (0.0, TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_device_is_refused(make, device, error):
    with pytest.raises(error, match="device"):
        make(device)


def test_no_device_means_zero_on_a_thread_with_no_context_and_leaves_it_none():
    assert on_new_thread(lambda: (cm.Arena().allocate(1).device, driver.current_context())) == (0, 0)


@pytest.mark.multi_gpu
def test_no_device_means_the_current_one():
    with driver.context(1):
        assert [make().device for make in (cm.Arena, cm.MemPool, cm.Stream, cm.ExecutionContext)] == [1] * 4


@pytest.mark.simulated
def test_using_one_device_disturbs_no_other():
    run_python(
        """
        with driver.context(0) as current:
            for allocator in (cm.Arena(1), cm.MemPool(1), cm.create_allocator("cuda-async", 1)):
                for stream in (None, cm.Stream(1), cm.SYNC):
                    buffer = allocator.allocate(100, stream)
                    assert driver.current_context() == current
                    buffer.close()
                allocator.trim_to(0)
                assert driver.current_context() == current
        assert not driver.context_is_active(2)
        """,
        env=environment(devices=3),
    )
