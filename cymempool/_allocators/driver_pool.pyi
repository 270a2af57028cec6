from typing import final

from typing_extensions import disjoint_base

from cymempool._core.allocator import Allocator

@disjoint_base
class DriverPool(Allocator): ...

@final
class AsyncAllocator(DriverPool):
    def __init__(self, device: int | None = None, *, label: str = "cuda") -> None: ...
