"""Calls the hooks as RMM's bridge does: through function pointers, with the GIL released."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

from cymempool.integrations._rmm import hooks

OK, OUT_OF_MEMORY, FAILED = range(3)
ERROR_SIZE = 2048
_Allocate = CFUNCTYPE(c_int, c_int, c_size_t, c_size_t, c_void_p, c_int, POINTER(c_void_p), c_char_p)


class Table(ctypes.Structure):
    _fields_ = [
        ("allocate", _Allocate),
        ("deallocate", CFUNCTYPE(c_int, c_int, c_void_p, c_void_p, c_char_p)),
    ]


table = Table.from_address(hooks.table_address())


def _call(hook, *arguments):
    error = ctypes.create_string_buffer(ERROR_SIZE)
    if code := hook(*arguments, error):
        raise (MemoryError if code == OUT_OF_MEMORY else RuntimeError)(error.value.decode())


class Resource:
    def __init__(self, device):
        self.device = device

    def allocate(self, size, stream, alignment=256):
        """With no stream, it is `allocate_sync`."""
        ptr, handle = c_void_p(), stream and stream.__cuda_stream__()[1]
        _call(table.allocate, self.device, size, alignment, handle, stream is None, byref(ptr))
        return ptr.value or 0

    def deallocate(self, ptr, size, stream):
        _call(table.deallocate, self.device, ptr, stream.__cuda_stream__()[1])
