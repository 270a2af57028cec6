"""The generated calls, bound to two tiny libraries that stand for an old and a new driver."""

import pytest

from codegen.locate import find_header
from tests.codegen.probes import run_cython
from tests.support.processes import compile_c

OLD_DRIVER = """
static int calls;
int cuInit(unsigned result) { calls++; return result; }
int cuDeviceGetCount(int *count) { *count = calls; return 0; }
int cuMemFree(unsigned pointer) { return 1; }
int cuMemFree_v2(unsigned long long pointer) { return 0; }
int cuStreamGetCaptureInfo_v2(void *stream, int *status, long *id, void *graph, void *nodes, void *count) {
    *id = 2;
    return nodes || count;
}
"""
NEW_DRIVER = f"""{OLD_DRIVER}
int cuStreamGetCaptureInfo_v3(void *s, int *state, long *id, void *g, void *nodes, void *edges, void *n) {{
    *id = 3;
    return nodes || edges || n;
}}
"""

PROBE = """
from posix.dlfcn cimport RTLD_NOW, dlopen

cdef explain(int status):
    return [status > 0, result_of(status), call_of(status).decode()]

cdef capture_info():
    cdef CUstreamCaptureStatus capturing
    cdef cuuint64_t symbol = 0
    cdef CUgraph graph
    cdef int status = cuStreamGetCaptureInfo(CU_STREAM_LEGACY, &capturing, &symbol, &graph)
    return [status, symbol]

cdef int calls = 0
found = dict(version=HEADER_VERSION, missing_code=MISSING, at_import=[driver_status(), cuInit(0)])
bind(dlopen("./old.so", RTLD_NOW))
found["bound"] = cuInit(0)
set_driver_status(-7)
found["refused"] = [cuInit(0), cuMemGetDefaultMemPool(NULL, NULL, CU_MEM_ALLOCATION_TYPE_PINNED)]
found["refusal"] = explain(-7)
set_driver_status(0)
found["success"] = cuDeviceGetCount(&calls)
found["calls_while_refused"] = calls
found["failure"] = explain(cuInit(999))
found["renamed"] = cuMemFree(1)
found["missing"] = explain(cuEventQuery(NULL))
found["optional"] = explain(cuMemGetDefaultMemPool(NULL, NULL, CU_MEM_ALLOCATION_TYPE_MANAGED))
found["old_capture_info"] = capture_info()
bind(dlopen("./new.so", RTLD_NOW))
found["new_capture_info"] = capture_info()
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    compile_c(OLD_DRIVER, folder / "old.so", "-shared", "-fPIC")
    compile_c(NEW_DRIVER, folder / "new.so", "-shared", "-fPIC")
    return run_cython(folder, find_header(), PROBE)


def test_gate_is_shut_until_it_is_opened(seen):
    assert seen["at_import"] == [-1, -1]
    assert seen["bound"] == -1


def test_refused_call_does_not_reach_the_driver(seen):
    assert seen["refused"] == [-7, -7]
    assert seen["refusal"] == [False, 0, ""]
    assert seen["calls_while_refused"] == 0


def test_status_names_the_call_and_its_result(seen):
    assert seen["success"] == 0
    assert seen["failure"] == [True, 999, "cuInit"]


def test_renamed_function_is_bound_by_its_new_name(seen):
    assert seen["renamed"] == 0


def test_function_that_header_or_driver_lacks_is_missing(seen):
    assert seen["missing"] == [True, seen["missing_code"], "cuEventQuery"]
    assert seen["optional"] == [True, seen["missing_code"], "cuMemGetDefaultMemPool"]


def test_capture_info_works_on_an_older_and_a_newer_driver(seen):
    assert seen["old_capture_info"] == [0, 2]
    assert seen["new_capture_info"] == [0, 3 if seen["version"] >= 13000 else 2]
