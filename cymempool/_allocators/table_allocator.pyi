from typing import final

from cymempool._allocators.borrowed import Borrowed

MEMORY_TYPES: tuple[str, ...]

@final
class TableAllocator(Borrowed):
    def __init__(self, capsule: object) -> None: ...
