"""Puts an exception into words, for a bridge to throw as its library's own."""

from cpython.exc cimport PyErr_SetInterrupt
from libc.stdio cimport snprintf

from cymempool._base.status cimport EXITING
from cymempool._driver.cuda cimport driver_status


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()


cdef bint is_python_running() noexcept nogil:
    return driver_status() != EXITING and Py_IsInitialized()


cdef bint write_failure(failure, const char* prefix_if_full, char* error, size_t room) noexcept:
    """Returns whether the failure is for lack of memory."""
    cdef bint full = isinstance(failure, MemoryError)
    text = "\n".join([str(failure), *getattr(failure, "__notes__", ())])
    if not full:
        text = f"cymempool: {type(failure).__name__}: {text}"
    # Only ASCII can be cut anywhere.
    cdef bytes encoded = text.encode("ascii", "backslashreplace")
    snprintf(error, room, "%s%s", prefix_if_full if full else <const char*>"", <const char*>encoded)
    if isinstance(failure, KeyboardInterrupt):
        PyErr_SetInterrupt()  # or it would arrive as a RuntimeError only
    return full
