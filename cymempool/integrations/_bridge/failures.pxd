cdef bint is_python_running() noexcept nogil
cdef bint write_failure(failure, const char* prefix_if_full, char* error, size_t room) noexcept
