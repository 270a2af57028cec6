"""Loads the driver at first use, and shuts the way to it after a fork and at exit."""

cimport cython
from libc.stdint cimport uintptr_t

cimport cymempool._driver.cuda as cuda  # spelled so, Cython sees that it depends on the header
from cymempool._base cimport status as statuses
from cymempool._base.status cimport EXITING, FORKED, NOT_STARTED

import _thread
import atexit
import os

from cymempool._base.errors import CudaError, Error, NoDeviceError, UnsupportedError


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void*, void*, void (*)() noexcept nogil)

cdef enum:
    OLDEST_DRIVER = 12000

before_exit = []  # Each is called after the last `atexit` handler, while the driver can still be used.

cdef object starting = _thread.RLock()
cdef int version = 0
cdef int devices = 0
cdef str no_library = None  # why loading failed; looking again is slow and finds nothing new


cdef int start() except -1:
    """Make the driver usable, and return the number of devices."""
    if cuda.driver_status() == FORKED or cuda.driver_status() == EXITING:
        check(cuda.driver_status())
    if not devices:
        with starting:
            if not devices:
                initialize()
    return devices


cdef int initialize() except -1:
    global devices
    cdef int count
    cuda.bind(<void*><uintptr_t>load_library())
    cuda.set_driver_status(OK)
    try:
        count = count_devices()
    except BaseException:
        cuda.set_driver_status(NOT_STARTED)
        raise
    atexit.register(ExitGuard())
    devices = count
    return 0


cdef object load_library():
    global no_library
    if no_library is None:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            return load_nvidia_dynamic_lib("cuda")._handle_uint
        except DynamicLibNotFoundError:
            no_library = "no CUDA driver is installed: libcuda.so.1 was not found"
    raise NoDeviceError(no_library)


cdef int count_devices() except -1:
    cdef int count = 0
    cdef Status status
    with nogil:
        status = cuda.cuInit(0)
    if cuda.result_of(status) == cuda.CUDA_ERROR_NOT_INITIALIZED:
        check(FORKED)  # what cuInit says in the child when another library started the driver
    if status != OK:
        name = cuda.error_name(cuda.result_of(status))
        raise NoDeviceError(f"the CUDA driver shows no device: cuInit failed with {name}")
    check(cuda.cuDriverGetVersion(&version))
    if version < OLDEST_DRIVER:
        raise UnsupportedError(f"the driver supports CUDA {format_version(version)}; cymempool needs 12.0")
    check(cuda.cuDeviceGetCount(&count))
    if count == 0:
        raise NoDeviceError("the CUDA driver shows no device")
    return count


def format_version(int version) -> str:
    """Write 13020 as 13.2."""
    return f"{version // 1000}.{version % 1000 // 10}"


def driver_version() -> int:
    """The newest CUDA release that the driver supports, such as 13000."""
    start()
    return version


@cython.final
@cython.internal
cdef class ExitGuard:
    """Refuses driver calls once every `atexit` handler has run, whatever their order.

    `atexit` lets go of its handlers only after it has called them all. It also lets go without
    calling them in a `multiprocessing` child, which is no exit.
    """

    cdef bint called

    def __call__(self):
        self.called = True

    def __dealloc__(self):
        if self.called and cuda.driver_status() == OK:
            try:
                for step in before_exit:
                    step()
            finally:
                cuda.set_driver_status(EXITING)


cdef void refuse_in_child() noexcept nogil:
    if cuda.driver_status() == OK:
        cuda.set_driver_status(FORKED)


def _renew_lock() -> None:
    global starting
    starting = _thread.RLock()


if pthread_atfork(NULL, NULL, refuse_in_child):
    raise MemoryError("cannot register the fork handler")
os.register_at_fork(after_in_child=_renew_lock)


cdef int raise_status(Status status) except -1:
    if status > 0:
        raise driver_error(cuda.call_of(status).decode(), cuda.result_of(status))
    if status == statuses.FORKED:
        raise Error(
            "CUDA cannot be used in a process forked after the driver was started; "
            "fork earlier, or use the 'spawn' start method"
        )
    if status == statuses.EXITING:
        raise Error("CUDA cannot be used once the interpreter has begun to exit")
    if status == statuses.NO_RECORDS:
        raise MemoryError("the host has no memory left for cymempool's own records")
    if status == statuses.OTHER_CONTEXT:
        raise UnsupportedError("the stream is not in its device's primary context, the only kind supported")
    if status == statuses.CAPTURE_INVALID:
        raise Error("the stream's graph capture has been invalidated; end the capture first")
    if status == statuses.CAPTURING:
        raise Error("memory cannot move while a graph is being captured; end the capture first")
    if status == statuses.SHARED:
        raise Error("memory that is shared with another process cannot move; have that process drop it first")
    if status == statuses.STILL_BUSY:
        raise Error("memory cannot move, as another thread keeps the device busy; stop that thread first")
    if status == statuses.WAIT_FAILED:
        raise Error("memory cannot move, as the wait for the device failed; earlier work may have crashed")
    raise Error(f"internal error: unexpected status {status}")


cdef object driver_error(str call, int result):
    if result == cuda.MISSING:
        return UnsupportedError(f"{call} is missing from the driver or from the header of this build")
    return CudaError(result, cuda.error_name(result), call)
