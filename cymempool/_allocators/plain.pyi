from typing import final

from cymempool._core.allocator import Allocator

@final
class PlainAllocator(Allocator):
    def __init__(self, memory_type: str, device: int | None = None) -> None: ...
