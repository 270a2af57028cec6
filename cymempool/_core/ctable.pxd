from cymempool._core.contract cimport AllocatorCore


cdef object export_table(AllocatorCore core)
