cdef int note_thread() except -1
cdef int stop_if_exiting() except -1
