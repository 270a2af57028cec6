from collections.abc import Callable

from typing_extensions import disjoint_base

from cymempool._allocators.borrowed import Borrowed

@disjoint_base
class CustomAllocator(Borrowed):
    _adopts_foreign: bool
    def __init__(
        self,
        allocate: Callable[..., int],
        deallocate: Callable[..., object],
        *,
        device: int | None = None,
        memory_type: str = "cuda",
        stream_ordered: bool = False,
        alignment: int = 256,
    ) -> None: ...
