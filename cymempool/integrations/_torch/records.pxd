from libc.stdint cimport uintptr_t

from cymempool._base.status cimport Status
from cymempool._base.table cimport Entry
from cymempool._core.backend cimport Allocation
from cymempool._streams.timeline cimport Timeline
from cymempool.integrations._bridge.pool_refs cimport PoolRef
from cymempool.integrations._torch.interface cimport TorchBlock


cdef struct Record:
    Entry entry   # Its key is the address plus the kind, since a segment's first tensor has the same address.
    Allocation allocation
    PoolRef* ref  # retained
    size_t requested


cdef bint keep_record(Record* record) noexcept nogil
cdef bint take_out_record(uintptr_t key, Record* record) noexcept nogil
cdef void free_record(Record* record) noexcept nogil
cdef void free_tensor(Record* record) noexcept nogil
cdef Status record_use(uintptr_t key, Timeline* timeline) noexcept nogil
cdef int find_block(void* ptr, int kind, TorchBlock* block) noexcept nogil
cdef size_t list_blocks(int device, TorchBlock* blocks, size_t room) noexcept nogil
