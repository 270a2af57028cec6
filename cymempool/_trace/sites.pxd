cpdef bint is_program_file(str filename) except -1
cpdef str format_site(str filename, object line, str function)
cdef str current_site()
