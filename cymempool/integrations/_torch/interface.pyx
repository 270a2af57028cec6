"""Turns a failure into a code and a message, for the caller of a hook to throw."""

from libc.stdio cimport snprintf

from cymempool._base.gil cimport is_python_thread
from cymempool._base.status cimport FORKED, is_out_of_memory
from cymempool._driver.loader cimport check
from cymempool.integrations._bridge.failures cimport is_python_running, write_failure


cdef const char* FULL = "CUDA out of memory. "  # what programs that search for a batch size look for


cdef int explain(Status status, char* error) noexcept nogil:
    if is_out_of_memory(status):
        snprintf(error, ERROR_SIZE, "%scymempool's pool is full", FULL)
        return OUT_OF_MEMORY
    if not is_python_running():
        snprintf(error, ERROR_SIZE, "cymempool: CUDA cannot be used once the interpreter has begun to exit")
    elif status == FORKED or is_python_thread():
        return explain_in_python(status, error)
    else:
        snprintf(error, ERROR_SIZE, "cymempool: the allocator failed with status %d", status)
    return FAILURE


cdef int explain_in_python(Status status, char* error) noexcept with gil:
    try:
        check(status)
    except BaseException as failure:
        report(failure, error)
    return FAILURE


cdef int report(failure, char* error) noexcept:
    return OUT_OF_MEMORY if write_failure(failure, FULL, error, ERROR_SIZE) else FAILURE
