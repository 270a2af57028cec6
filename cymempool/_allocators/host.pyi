from typing import final

from cymempool._core.allocator import Allocator

@final
class HostAllocator(Allocator):
    def __init__(self) -> None: ...
