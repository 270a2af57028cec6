from cymempool.integrations._torch.interface cimport TorchStream


cdef int allocate(size_t size, const TorchStream* stream, void** ptr, char* error) noexcept nogil
cdef int allocate_segment(size_t size, const TorchStream* stream, void** ptr, char* error) noexcept nogil
cdef double get_fraction(int device) noexcept nogil
cdef int set_fraction(double fraction, int device, char* error) noexcept nogil
