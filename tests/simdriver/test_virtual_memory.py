import ctypes

import pytest

from tests.simdriver.calls import (
    DEVICE,
    FILE_DESCRIPTOR,
    HOST_NUMA,
    NO_ACCESS,
    PAGE,
    READ_WRITE,
    Location,
    PageProperties,
    cpu_can_write,
    grant,
    outcome,
    page_properties,
    pointer_attribute,
    unused,
)
from tests.support import driver

pytestmark = pytest.mark.gpu


def access(ptr):
    return driver.get("cuMemGetAccess", ctypes.byref(Location(DEVICE, 0)), ptr)


def test_sizes_are_multiples_of_two_mebibytes(make):
    assert driver.get("cuMemGetAllocationGranularity", page_properties(), 0) == PAGE
    assert outcome("cuMemCreate", unused(), PAGE + 4096, page_properties(), 0) == "INVALID_VALUE"
    assert outcome("cuMemCreate", unused(), 1 << 46, page_properties(), 0) == "OUT_OF_MEMORY"


def test_addresses_cost_no_memory(make):
    before = driver.free_memory()
    base = make.addresses(256 << 30)
    assert base % PAGE == 0
    assert not driver.is_mapped(base)
    assert before - driver.free_memory() < 8 * PAGE


def test_work_runs_across_neighbouring_mappings(make, stream):
    base = make.addresses(4 * PAGE)
    make.mapping(base)
    make.mapping(base + PAGE, 3 * PAGE)
    driver.fill(base, 4 * PAGE, 1, stream)
    driver.fill(base + PAGE - 2, 4, 2, stream)
    assert driver.read(base + PAGE - 3, 6, stream) == b"\1\2\2\2\2\1"


def test_the_address_range_is_one_mapping_and_the_attribute_the_reservation(make):
    base = make.addresses(4 * PAGE)
    make.mapping(base)
    second = make.mapping(base + PAGE)
    size = ctypes.c_size_t()
    assert (driver.get("cuMemGetAddressRange", ctypes.byref(size), second + 8), size.value) == (second, PAGE)
    assert (pointer_attribute(second, 11), pointer_attribute(second, 12)) == (base, 4 * PAGE)


def test_a_new_mapping_has_no_access(make):
    ptr = make.mapping(make.addresses(PAGE), accessible=False)
    assert access(ptr) == NO_ACCESS
    driver.call("cuMemSetAccess", ptr, PAGE, grant(), 1)
    assert access(ptr) == READ_WRITE
    assert not cpu_can_write(ptr)


def test_a_handle_is_mapped_whole_and_onto_free_addresses(make):
    base, handle = make.addresses(4 * PAGE), make.pages(2 * PAGE)
    assert outcome("cuMemMap", base, PAGE, PAGE, handle, 0) == "NOT_SUPPORTED"
    assert outcome("cuMemMap", base, PAGE, 0, handle, 0) == "NOT_SUPPORTED"
    make.mapping(base, 2 * PAGE, handle)
    assert outcome("cuMemMap", base + PAGE, 2 * PAGE, 0, handle, 0) == "INVALID_VALUE"
    assert outcome("cuMemUnmap", base, PAGE) == "INVALID_VALUE"
    assert outcome("cuMemAddressFree", base, 4 * PAGE) == "INVALID_VALUE"


def test_bytes_follow_their_pages(make, stream):
    base, handle = make.addresses(3 * PAGE), make.pages()
    make.mapping(base, handle=handle)
    alias = make.mapping(base + PAGE, handle=handle)
    driver.fill(base, 16, 4, stream)
    assert driver.read(alias, 16, stream) == b"\4" * 16
    driver.call("cuMemUnmap", base, 2 * PAGE)
    assert not driver.is_mapped(alias)
    assert driver.read(make.mapping(base + 2 * PAGE, handle=handle), 16, stream) == b"\4" * 16


def test_released_pages_live_until_they_are_unmapped(make, stream):
    size = 32 * PAGE
    handle = driver.get("cuMemCreate", size, page_properties(), 0)
    ptr = make.mapping(make.addresses(size), size, handle)
    driver.call("cuMemRelease", handle)
    driver.fill(ptr, 16, 4, stream)
    assert driver.read(ptr, 16, stream) == b"\4" * 16
    before = driver.free_memory()
    driver.call("cuMemUnmap", ptr, size)
    assert driver.free_memory() - before >= size


def test_a_mapping_gives_back_its_handle_and_properties(make):
    handle = make.pages(handle_types=FILE_DESCRIPTOR, rdma=1)
    ptr = make.mapping(make.addresses(PAGE), handle=handle)
    retained = driver.get("cuMemRetainAllocationHandle", ptr + 100)
    make.later(driver.call, "cuMemRelease", retained)
    properties = PageProperties()
    driver.call("cuMemGetAllocationPropertiesFromHandle", ctypes.byref(properties), retained)
    assert retained == handle
    assert (properties.handle_types, properties.rdma, properties.location.type) == (
        FILE_DESCRIPTOR,
        1,
        DEVICE,
    )
    assert outcome("cuMemRetainAllocationHandle", unused(), make.memory()) == "INVALID_VALUE"


def test_mapping_and_unmapping_wait_for_no_work(make, stream):
    base = make.addresses(PAGE)
    with make.gate(stream) as gate:
        make.mapping(base)
        driver.call("cuMemUnmap", base, PAGE)
        assert not gate.is_open


def test_the_cpu_reaches_host_pages_only_once_it_is_granted_access(make, stream):
    if driver.version() < 12020:
        pytest.skip("needs a 12.2 driver")
    ptr = make.mapping(make.addresses(PAGE), handle=make.pages(where=HOST_NUMA))
    driver.fill(ptr, 16, 6, stream)
    driver.synchronize(stream)
    before_grant = cpu_can_write(ptr)
    driver.call("cuMemSetAccess", ptr, PAGE, grant(HOST_NUMA), 1)
    assert cpu_can_write(ptr)
    assert ctypes.string_at(ptr, 16) == b"\6" * 16
    driver.call("cuMemUnmap", ptr, PAGE)
    assert (before_grant, cpu_can_write(ptr)) == (False, False)


def test_a_copy_may_span_host_pages_but_a_fill_may_not(make, stream):
    if driver.version() < 12020:
        pytest.skip("needs a 12.2 driver")
    base = make.addresses(2 * PAGE)
    for page in (base, base + PAGE):
        make.mapping(page, handle=make.pages(where=HOST_NUMA))
    driver.call("cuMemSetAccess", base, 2 * PAGE, grant(HOST_NUMA), 1)
    assert outcome("cuMemsetD8Async", base + PAGE // 2 + 7, 1, PAGE + 1, stream) == "INVALID_VALUE"
    assert outcome("cuMemcpyAsync", make.memory(), base + PAGE - 8, 16, stream) == "SUCCESS"
    driver.synchronize(stream)
