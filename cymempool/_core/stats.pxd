from cymempool._core.contract cimport AllocatorCore


cdef object stats_of(AllocatorCore core)
