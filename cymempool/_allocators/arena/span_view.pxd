# For tools that expect each byte at one address: in a span while a block has it there, and otherwise at its
# home. All of this is under the lock.

from libc.stdint cimport uintptr_t

from cymempool._allocators.arena.page_table cimport Mapping
from cymempool._allocators.arena.state cimport Span


# Offsets in a page.
cdef struct Part:
    size_t start, end


cdef inline Part part_in_block(Mapping* mapping) noexcept nogil:
    """What a span's block has of a page at one of its addresses. If nothing, both offsets are 0."""
    cdef Span* span = <Span*>mapping.span
    cdef uintptr_t at = mapping.entry.key
    if span == NULL or not span.is_live or span.block.address + span.block.size <= at:
        return Part(0, 0)
    cdef size_t end = min(span.block.address + span.block.size - at, mapping.page.size)
    return Part(max(span.block.address, at) - at, end)


cdef inline Part first_lent(Mapping* home, size_t offset) noexcept nogil:
    """The first part of a page from an offset on that a span's block has, or an empty one at its end."""
    cdef Part part, first = Part(home.page.size, home.page.size)
    cdef Mapping* mapping = <Mapping*>home.page.mappings
    while mapping != NULL:
        part = part_in_block(mapping)
        if part.end > offset and part.start < first.start:
            first = part
        mapping = mapping.next
    return first


cdef inline bint next_shown(Mapping* mapping, Part* part) noexcept nogil:
    """Step from `Part(0, 0)` through the parts of a page that count as being at this one of its addresses."""
    cdef size_t offset = part.end
    cdef Part lent
    if mapping.span != NULL:
        part[0] = part_in_block(mapping)
        return part.end > offset
    while offset < mapping.page.size:
        lent = first_lent(mapping, offset)
        if lent.start > offset:
            part[0] = Part(offset, lent.start)
            return True
        offset = lent.end
    return False
