"""Many threads at once, which is what gives the sanitizers something to find."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simdriver.calls import MIB
from tests.support import driver

pytestmark = pytest.mark.gpu


def test_a_pool_shared_by_threads_never_gives_the_same_bytes_twice(make):
    pool = make.pool(threshold=0)

    def churn(seed):
        chance, stream, blocks, wrong = random.Random(seed), driver.create_stream(), [], 0
        for step in range(150):
            size, byte = chance.choice([1, 700, 5000, MIB // 4]), chance.randrange(1, 256)
            ptr = driver.get("cuMemAllocFromPoolAsync", size, pool, stream)
            driver.fill(ptr, size, byte, stream)
            blocks.append((ptr, size, byte))
            if step % 10 == 0:
                driver.delay(stream, 0.0002)
                earlier, stream = stream, driver.create_stream()
                driver.wait(stream, earlier)
                driver.destroy_stream(earlier)
            while len(blocks) > (8 if step < 149 else 0):
                ptr, size, byte = blocks.pop(chance.randrange(len(blocks)))
                if chance.random() < 0.3:
                    wrong += size - driver.read(ptr, size, stream).count(byte)
                driver.call("cuMemFreeAsync", ptr, stream)
        driver.synchronize(stream)
        driver.destroy_stream(stream)
        return wrong

    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(churn, range(6))) == [0] * 6
    assert driver.pool_attribute(pool, "used_mem_current") == 0
    assert driver.pool_attribute(pool, "reserved_mem_current") == 0
