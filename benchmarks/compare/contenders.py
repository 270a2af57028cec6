"""Each allocator, behind one interface. A library is imported only in the process that measures it."""

import os
from pathlib import Path
from typing import Any

from common import build_floor

import cymempool as cm
from compare import driver
from compare.results import ARENA, BASELINE, CUPY, EXPANDABLE, FLOOR, HOST_ARENA, MEMPOOL, PYTORCH, SLABS


class Contender:
    """`call`, `call_on_stream` and `switch` are source text, which is compiled into the timed loops.

    They can name `size`, `stream`, and whatever `open` returns. So every library is called in its own
    fastest way that gives an owning object, with no wrapper in between.
    """

    call = "allocate(size)"
    call_on_stream = "allocate(size, stream)"
    switch = "pass"  # makes `stream` current, in a library that has a current stream
    why_no_limit = ""
    version: str
    default_stream: Any = None
    pool: Any = None

    def open(self, limit: int | None) -> dict[str, Any]:
        """Start with no memory."""
        raise NotImplementedError

    def close(self) -> None:
        """Give all memory back to the device. Nothing is live, and the device is idle."""
        self.pool = None

    def peak_reserved(self) -> int | None:
        return None

    def own_stream(self) -> Any:
        return cm.Stream(0)

    def wrap(self, stream: driver.ForeignStream) -> Any:
        return cm.Stream.from_handle(stream.handle)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)


class Floor(Contender):
    def __init__(self) -> None:
        self.version = ""
        self._floor = build_floor()

    def open(self, limit: int | None) -> dict[str, Any]:
        return {"allocate": self._floor.allocate}


class Arena(Contender):
    def __init__(self) -> None:
        self.version = f"cymempool built for CUDA {cm.build_info.cuda_version}"

    def make(self, limit: int | None) -> cm.Allocator:
        return cm.Arena(0, limit=limit)

    def open(self, limit: int | None) -> dict[str, Any]:
        self.pool = self.make(limit)
        return {"allocate": self.pool.allocate}

    def close(self) -> None:
        self.pool.trim_to(0)
        self.pool = None

    def peak_reserved(self) -> int:
        return int(self.pool.stats().peak_reserved)


class Baseline(Arena):
    """The arena of another build, which its process imports in place of this one."""

    def __init__(self, folder: Path) -> None:
        if not Path(cm.__file__).is_relative_to(folder):
            raise ImportError(f"cymempool came from {Path(cm.__file__).parent}, not from {folder}")
        self.version = f"the baseline is the build in {folder.name}"


class Slabs(Arena):
    def make(self, limit: int | None) -> cm.Allocator:
        return cm.Arena(upstream=cm.create_allocator("cuda", 0), limit=limit)


class HostArena(Arena):
    def make(self, limit: int | None) -> cm.Allocator:
        return cm.Arena(cm.HOST, limit=limit)


class MemPool(Arena):
    def make(self, limit: int | None) -> cm.Allocator:
        return cm.MemPool(0, limit=limit)


class CuPy(Contender):
    call_on_stream = Contender.call
    switch = "stream.use()"

    def __init__(self) -> None:
        import cupy

        self._cuda = cupy.cuda
        self.version = f"CuPy {cupy.__version__}"
        self.default_stream = cupy.cuda.Stream.null

    def open(self, limit: int | None) -> dict[str, Any]:
        self.default_stream.use()
        self.pool, self._peak = self._cuda.MemoryPool(), 0
        self.pool.set_limit(size=limit or 0)
        return {"allocate": self.pool.malloc}

    def close(self) -> None:
        self.pool.free_all_blocks()
        self.pool = None

    def peak_reserved(self) -> int:
        """It keeps no peak, and shrinks only when the device is full. So this is asked after each pass."""
        self._peak = max(self._peak, int(self.pool.total_bytes()))
        return self._peak

    def own_stream(self) -> Any:
        return self._cuda.Stream(non_blocking=True)

    def wrap(self, stream: driver.ForeignStream) -> Any:
        return self._cuda.Stream.from_external(stream)


class PyTorch(Contender):
    call = call_on_stream = "Storage(size, device=device)"
    switch = "set_stream(stream)"
    settings = "expandable_segments:False"

    def __init__(self) -> None:
        os.environ["PYTORCH_ALLOC_CONF"] = os.environ["PYTORCH_CUDA_ALLOC_CONF"] = self.settings
        import torch

        torch.cuda.init()
        self._torch = torch
        self._capacity = driver.free_and_total_memory()[1]
        self.version = f"PyTorch {torch.__version__}"
        self.default_stream = torch.cuda.default_stream()

    def open(self, limit: int | None) -> dict[str, Any]:
        torch = self._torch
        torch.cuda.set_stream(self.default_stream)
        torch.cuda.set_per_process_memory_fraction(1.0 if limit is None else limit / self._capacity)
        torch.cuda.reset_peak_memory_stats()
        device = torch.device("cuda", 0)
        return {"Storage": torch.UntypedStorage, "device": device, "set_stream": torch.cuda.set_stream}

    def close(self) -> None:
        self._torch.cuda.empty_cache()

    def peak_reserved(self) -> int:
        return int(self._torch.cuda.max_memory_reserved())

    def own_stream(self) -> Any:
        return self._torch.cuda.Stream()

    def wrap(self, stream: driver.ForeignStream) -> Any:
        return self._torch.cuda.ExternalStream(stream.handle)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, self._torch.OutOfMemoryError)


class PyTorchExpandable(PyTorch):
    settings = "expandable_segments:True"


class RmmPool(Contender):
    call = "Buffer(size=size, mr=pool)"
    call_on_stream = "Buffer(size=size, stream=stream, mr=pool)"

    def __init__(self) -> None:
        import rmm
        from rmm.pylibrmm.stream import Stream

        rmm.set_logging_level(rmm.level_enum.off)  # It logs each failure of the search for a limit.
        self._rmm, self._stream_class = rmm, Stream
        self.version = f"RMM {rmm.__version__}"

    def make(self, mr: Any, limit: int | None) -> Any:
        # Under a limit it does best when it takes all of it at once.
        return mr.PoolMemoryResource(mr.CudaMemoryResource(), limit or 0, limit)

    def open(self, limit: int | None) -> dict[str, Any]:
        self.pool = self.make(self._rmm.mr, limit)
        return {"Buffer": self._rmm.DeviceBuffer, "pool": self.pool}

    def peak_reserved(self) -> int | None:
        return int(self.pool.pool_size())

    def own_stream(self) -> Any:
        return self._stream_class()

    def wrap(self, stream: driver.ForeignStream) -> Any:
        return self._stream_class(stream)


class RmmArena(RmmPool):
    def make(self, mr: Any, limit: int | None) -> Any:
        return mr.ArenaMemoryResource(mr.CudaMemoryResource(), limit)

    def peak_reserved(self) -> None:
        return None  # It takes half of the device, whatever the work.


class RmmAsync(RmmPool):
    why_no_limit = "it has no limit on what it reserves"

    def make(self, mr: Any, limit: int | None) -> Any:
        return mr.CudaAsyncMemoryResource()

    def peak_reserved(self) -> int:
        probe = self._rmm.DeviceBuffer(size=1, mr=self.pool)
        return driver.peak_reserved_by_pool_of(probe.ptr)


class CudaCore(Contender):
    call = call_on_stream = "allocate(size, stream=stream)"

    def __init__(self) -> None:
        from cuda import core

        self._core, self._device = core, core.Device(0)
        self._device.set_current()
        self.version = f"cuda.core {core.__version__}"
        self.default_stream = self._device.default_stream

    def open(self, limit: int | None) -> dict[str, Any]:
        options = self._core.DeviceMemoryResourceOptions(max_size=limit or 0)
        self.pool = self._core.DeviceMemoryResource(self._device, options)
        return {"allocate": self.pool.allocate}

    def close(self) -> None:
        self.pool.close()
        self.pool = None

    def peak_reserved(self) -> int:
        return int(self.pool.attributes.reserved_mem_high)

    def own_stream(self) -> Any:
        return self._device.create_stream()

    def wrap(self, stream: driver.ForeignStream) -> Any:
        return self._device.create_stream(stream)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error)


CONTENDERS: dict[str, type[Contender]] = {
    ARENA: Arena,
    BASELINE: Baseline,
    SLABS: Slabs,
    MEMPOOL: MemPool,
    CUPY: CuPy,
    PYTORCH: PyTorch,
    EXPANDABLE: PyTorchExpandable,
    "RMM pool": RmmPool,
    "RMM arena": RmmArena,
    "RMM async": RmmAsync,
    "cuda.core": CudaCore,
    HOST_ARENA: HostArena,
    FLOOR: Floor,
}
