from typing_extensions import disjoint_base

from cymempool._core.allocator import Allocator

@disjoint_base
class Borrowed(Allocator): ...
