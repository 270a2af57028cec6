from libc.stdint cimport int64_t, uint64_t


# A ValueError from these finishes the sentence "<column> '<cell>' ...".
cdef int action(str cell) except -1
cdef int64_t byte_count(str cell) except -1
cdef uint64_t address(str cell) except? 0
cdef double time_of_day(str cell) except? -1
