from cymempool._base.status cimport Status
from cymempool._driver.cuda cimport CUcontext, CUdevice_attribute, CUstreamCaptureMode


cdef enum:
    HOST = -1
    MAX_DEVICES = 64

# What `enter_device` changed on this thread.
cdef struct Scope:
    bint pushed
    CUstreamCaptureMode mode


cdef int check_device(device) except -2
cdef int open_device(device) except -2
cdef Status retain_context(int device) noexcept nogil
cdef Status current_device(int* device) noexcept nogil
cdef Status device_of_context(CUcontext context, int* device) noexcept nogil
cdef Status enter_device(int device, Scope* scope) noexcept nogil
cdef void leave_device(Scope* scope) noexcept nogil
cdef Status free_memory(int device, size_t* free) noexcept nogil
cdef int attribute(int device, CUdevice_attribute which) except? -1
cdef list check_peers(tuple devices, int owner, bint allowed)
