cdef int start() except -1
