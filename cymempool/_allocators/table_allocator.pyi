from typing import final

from cymempool._allocators.borrowed import Borrowed

@final
class TableAllocator(Borrowed):
    def __init__(self, capsule: object) -> None: ...
