from typing import Any, final

from cymempool._allocators.mempool import MemPool
from cymempool._core.buffer import Buffer

@final
class ImportedPool(MemPool): ...

def reduce_pool(pool: MemPool) -> tuple[Any, ...]: ...
def reduce_buffer(pool: MemPool, buffer: Buffer) -> tuple[Any, ...]: ...
