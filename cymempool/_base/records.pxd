# Records of one size, cut from chunks so that each costs no malloc header. Takes no lock.
# All zeros is an empty stock.

from libc.stdlib cimport free, malloc

from cymempool._base.compiler cimport ensure


cdef struct Link:
    Link* next


cdef struct Records:
    Link* spare
    size_t spare_count
    Link* chunks
    size_t total


cdef inline bint stock(Records* records, size_t size, size_t wanted) noexcept nogil:
    """Make sure that the next `wanted` calls of `new_record` succeed."""
    while records.spare_count < wanted:
        if not add_chunk(records, size):
            return False
    return True


cdef inline void* new_record(Records* records) noexcept nogil:
    ensure(records.spare != NULL, "records are stocked before they are taken")
    cdef Link* record = records.spare
    records.spare = record.next
    records.spare_count -= 1
    return record


cdef inline void drop_record(Records* records, void* record) noexcept nogil:
    (<Link*>record).next = records.spare
    records.spare = <Link*>record
    records.spare_count += 1


cdef inline bint add_chunk(Records* records, size_t size) noexcept nogil:
    cdef size_t count = min(max(records.total, <size_t>32), <size_t>1024)
    cdef Link* chunk = <Link*>malloc(count * size + 64)
    if chunk == NULL:
        return False
    chunk.next = records.chunks
    records.chunks = chunk
    records.total += count
    cdef char* first = <char*>((<size_t>chunk + 64) & ~<size_t>63)  # on a cache line, past the link
    while count:
        count -= 1
        drop_record(records, first + count * size)
    return True


cdef inline void free_records(Records* records) noexcept nogil:
    cdef Link* chunk
    while records.chunks != NULL:
        chunk = records.chunks
        records.chunks = chunk.next
        free(chunk)
