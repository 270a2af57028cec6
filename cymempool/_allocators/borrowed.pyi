from typing_extensions import disjoint_base

from cymempool._core.allocator import Allocator

MEMORY_TYPES: tuple[str, ...]

@disjoint_base
class Borrowed(Allocator): ...
