from libc.stdint cimport uintptr_t

from cymempool._base.status cimport Status
from cymempool._core.contract cimport Allocation, AllocatorCore
from cymempool._driver.timeline cimport Timeline


cdef Status keep_raw(AllocatorCore core, Allocation* allocation) noexcept nogil
cdef bint take_out_raw(AllocatorCore core, uintptr_t ptr, Allocation* allocation) noexcept nogil
cdef Status record_raw(AllocatorCore core, uintptr_t ptr, Timeline* named) noexcept nogil
cdef void forget_raw(AllocatorCore core) noexcept nogil
