from cymempool._base.status cimport Status
from cymempool._driver.cuda cimport CUstream
from cymempool._streams.group cimport Group
from cymempool._streams.timeline cimport Timeline


cdef Status create_stream(int device, Timeline** timeline) noexcept nogil
cdef Status service_stream(int device, Timeline** timeline) noexcept nogil
cdef Timeline* register_stable_stream(Group* group, CUstream handle, int device) noexcept nogil
cdef bint join_if_stable(Group* group, CUstream handle, int device) noexcept nogil
cdef Status library_timeline(Group* group, CUstream handle, int device, Timeline** timeline) noexcept nogil
cdef Timeline* timeline_meant(Timeline* named, bint capturing) noexcept nogil
cdef void prepare_capture(Group* group, CUstream handle, int device) noexcept nogil


cdef inline Status timeline_of_handle(CUstream handle, int device, Timeline** timeline) noexcept nogil:
    """`library_timeline` for a caller whose blocks need only this one stream to have finished."""
    return library_timeline(NULL, handle, device, timeline)
