# What code that runs without the GIL returns instead of raising.
# A positive status is a failed driver call, as the generated wrappers pack it.

ctypedef int Status

cdef enum:
    OK = 0
    NOT_STARTED = -1       # the driver is not loaded yet
    FORKED = -2
    EXITING = -3
    CLOSED = -4
    NO_MEMORY = -5         # the device or the host is full: other pools can help
    AT_LIMIT = -6          # the allocator's own limit is in the way: they cannot
    TOO_LARGE = -7         # nothing that could be freed would make room
    NO_ADDRESS_SPACE = -8
    NO_RECORDS = -9        # malloc failed for our own bookkeeping
    UNKNOWN_POINTER = -10
    WRONG_DEVICE = -11
    OTHER_CONTEXT = -12    # a stream that is not in its device's primary context
    CAPTURE_INVALID = -13
    CALLBACK_FAILED = -14  # the allocator keeps the cause, and raises it from `_raise`


cdef inline bint is_out_of_memory(Status status) noexcept nogil:
    return NO_ADDRESS_SPACE <= status <= NO_MEMORY
