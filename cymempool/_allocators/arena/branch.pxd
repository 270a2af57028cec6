# A branch is a private heap for a thread that keeps colliding on the arena's lock through the C table.
# It serves one thread and one stream out of chunks that it borrows from the arena.
#
# Its lock may be held while the arena's is taken, never the other way round, and only without the GIL.

from libc.stdint cimport uint64_t

from cymempool._allocators.arena.heap cimport Block, Heap
from cymempool._allocators.arena.recent cimport Recent
from cymempool._base.lock cimport Lock
from cymempool._base.table cimport Table
from cymempool._core.contract cimport Ledger
from cymempool._driver.timeline cimport Timeline


cdef struct Branch:
    Lock lock
    Timeline* timeline  # held; NULL while the branch is closed. Stored atomically, for `branch_if_open`.
    void* argument      # what the C table's callers call that stream
    uint64_t newest     # its ticket at the latest free, or the latest chunk
    double since        # its opening or, while it is closed, the first of the collisions
    int collisions
    Ledger ledger       # the arena's counts its peak as credit
    Table live          # of blocks, whose stamps are the sizes asked for
    Block* chunks       # live blocks of the arena; the `link` of each is the first block inside it
    size_t held         # their bytes
    Recent recent
    Heap heap           # its records are borrowed from the arena's, so that its blocks can go there
