"""What Cython code sees through the generated declarations, against the C compiler and cuda.bindings."""

import ctypes
import subprocess

import pytest
from cuda.bindings import driver

from codegen import wanted
from codegen.locate import find_header
from codegen.selection import read_header
from tests.codegen.probes import run_cython
from tests.support.processes import compile_c


@pytest.fixture(scope="module")
def bindings():
    return read_header(find_header())


@pytest.fixture(scope="module")
def facts(bindings):
    """Each size, offset and value: its C expression, and its Cython one."""
    facts = {name: f"<long long>{name}" for name in wanted.MACROS}
    for enum in bindings.enums.values():
        facts |= {name: f"<long long>{name}" for name in enum.enumerators}
    for struct in wanted.LAYOUTS:
        facts[f"sizeof({struct})"] = f"sizeof({struct})"
        for field in bindings.structs[struct].fields:
            if (struct, field) not in wanted.OPTIONAL_FIELDS:
                facts[f"offsetof({struct}, {field})"] = f"<size_t>&(<{struct}*>NULL).{field}"
    rdma = "allocFlags.gpuDirectRDMACapable"
    facts[f"offsetof(CUmemAllocationProp, {rdma})"] = f"<size_t>&(<CUmemAllocationProp*>NULL).{rdma}"
    return facts


@pytest.fixture(scope="module")
def seen(tmp_path_factory, bindings, facts):
    source = f"""
from libc.string cimport memset
cdef CUmemPoolProps props
memset(&props, 0, sizeof(props))
cdef long long[{len(facts)}] values = [{", ".join(facts.values())}]
found = dict(
    facts=dict(zip({" ".join(facts).replace(", ", ",")!r}.split(), values)),
    took_limit=set_CUmemPoolProps_maxSize(&props, 0x1122334455),
    props=(<char*>&props)[:sizeof(props)].hex(),
    flags=[{", ".join(f"HAS_{name}" for name in bindings.features)}],
    module=[HEADER_VERSION, LOCATION_LAYOUT, HEADER_FEATURES],
    errors=[error_name(code) for code in range(1000)],
)
"""
    found = run_cython(tmp_path_factory.mktemp("generated"), bindings.header, source)
    found["facts"] = {name.replace(",", ", "): value for name, value in found["facts"].items()}
    return found


def contents(struct):
    return ctypes.string_at(struct.getPtr(), driver.sizeof(type(struct)))


def test_sizes_offsets_and_values_are_the_c_compilers(tmp_path, bindings, facts, seen):
    prints = "".join(f'printf("%lld\\n", (long long){expression});' for expression in facts)
    source = f"#include <stddef.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}"
    program = compile_c(source, tmp_path / "facts", "-include", bindings.header)

    values = map(int, subprocess.check_output([program]).split())

    assert seen["facts"] == dict(zip(facts, values, strict=True))


def test_enumerators_have_the_values_of_cuda_bindings(bindings, seen):
    theirs = {
        name: int(member)
        for enum in bindings.enums
        for name, member in getattr(driver, enum).__members__.items()
    }
    ours = {name: seen["facts"][name] for enum in bindings.enums.values() for name in enum.enumerators}
    # The two may be of different releases, and this one counts the others.
    shared = (ours.keys() & theirs.keys()) - {"CU_DEVICE_ATTRIBUTE_MAX"}

    assert len(shared) > 250
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}
    if bindings.version == driver.CUDA_VERSION:
        assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("struct", wanted.LAYOUTS)
def test_sizes_are_those_of_cuda_bindings(seen, struct):
    assert seen["facts"][f"sizeof({struct})"] == driver.sizeof(getattr(driver, struct))


@pytest.mark.parametrize(
    ("struct", "field", "value"),
    [
        ("CUmemLocation", "type", driver.CUmemLocationType(1)),
        ("CUmemLocation", "id", 1),
        ("CUmemAccessDesc", "flags", driver.CUmemAccess_flags(1)),
        ("CUmemPoolProps", "allocType", driver.CUmemAllocationType(1)),
        ("CUmemPoolProps", "handleTypes", driver.CUmemAllocationHandleType(1)),
        ("CUmemAllocationProp", "requestedHandleTypes", driver.CUmemAllocationHandleType(1)),
    ],
)
def test_offsets_are_where_cuda_bindings_writes(seen, struct, field, value):
    theirs = getattr(driver, struct)()
    setattr(theirs, field, value)

    assert seen["facts"][f"offsetof({struct}, {field})"] == contents(theirs).index(1)


@pytest.mark.parametrize("struct", ["CUmemAccessDesc", "CUmemPoolProps", "CUmemAllocationProp"])
def test_nested_locations_are_where_cuda_bindings_writes(seen, struct):
    theirs = getattr(driver, struct)()
    theirs.location.type = driver.CUmemLocationType(1)

    assert seen["facts"][f"offsetof({struct}, location)"] == contents(theirs).index(1)


def test_optional_field_is_set_as_cuda_bindings_sets_it_or_not_at_all(bindings, seen):
    theirs = driver.CUmemPoolProps()
    if bindings.version >= 12020:
        theirs.maxSize = 0x1122334455

    assert seen["took_limit"] == (bindings.version >= 12020)
    assert seen["props"] == contents(theirs).hex()


def test_error_names_come_from_the_header(seen):
    assert seen["errors"][2] == driver.CUresult(2).name == "CUDA_ERROR_OUT_OF_MEMORY"
    assert seen["errors"][999] == driver.CUresult(999).name
    assert seen["errors"][99] == "CUDA error 99"


def test_features_are_those_of_the_release(seen):
    version, layout, features = seen["module"]
    since = {
        "CU_MEM_LOCATION_TYPE_HOST": 12020,
        "CU_MEM_LOCATION_TYPE_HOST_NUMA": 12020,
        "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID": 12020,
        "CUmemPoolProps_maxSize": 12020,
        "cuStreamGetGreenCtx": 12040,
        "CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED": 12090,
        "CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED": 13000,
        "CU_MEM_LOCATION_TYPE_NONE": 13000,
        "CU_MEM_ALLOCATION_TYPE_MANAGED": 13000,
        "cuMemGetDefaultMemPool": 13000,
    } | dict.fromkeys(wanted.OPTIONAL_ENUMERATORS["CUmemPool_attribute"], 13020)

    assert version == seen["facts"]["CUDA_VERSION"]
    assert layout == ("union" if version >= 13020 else "int")
    assert features == {name: version >= since[name] for name in features}
    assert seen["flags"] == list(features.values())
