"""The registry of allocator names."""

from __future__ import annotations

import _thread
import os

from cymempool._allocators.arena.arena import Arena
from cymempool._allocators.driver_pool import AsyncAllocator
from cymempool._allocators.host import HostAllocator
from cymempool._allocators.mempool import MemPool
from cymempool._base.constants import HOST
from cymempool._core.allocator import Allocator

TYPE_CHECKING = False  # importing typing would double the import time of the package
if TYPE_CHECKING:
    from collections.abc import Callable

    _Factory = Callable[[int | None], Allocator]

_MEMORY_TYPES = ("cuda", "cuda-managed", "cuda-pinned", "host")
_registered: dict[str, tuple[_Factory, str | Callable[[], str]]] = {}
_discovery = _thread.RLock()
_discovered = False


def register_allocator(name: str, factory: _Factory, *, memory_type: str | Callable[[], str]) -> None:
    """Make `create_allocator(name, device)` call `factory(device)`.

    `memory_type` is that of its memory, or a function that says so when asked.
    """
    if not isinstance(name, str):
        raise TypeError(f"an allocator's name must be text, not {type(name).__name__}")
    if name.split() != [name] or "," in name:
        raise ValueError(f"an allocator's name is one word with no comma, which {name!r} is not")
    if not callable(factory):
        raise TypeError(f"the factory must be callable, not {type(factory).__name__}")
    entry = (factory, memory_type if callable(memory_type) else _check_memory_type(memory_type))
    if _registered.setdefault(name, entry) is not entry:
        raise ValueError(f"an allocator named {name!r} is already registered")


def unregister_allocator(name: str) -> None:
    """Forget a name. Allocators already made from it are not affected."""
    _look_up(name)
    del _registered[name]


def allocator_names() -> tuple[str, ...]:
    """Every name that `create_allocator` takes, those of installed packages included."""
    _discover()
    return tuple(_registered)


def create_allocator(name: str, device: int | None = None) -> Allocator:
    """Make a new allocator by name. The names for host memory give the same whatever the device."""
    allocator = _look_up(name)[0](device)
    if not isinstance(allocator, Allocator):
        raise TypeError(f"the factory of {name!r} returned {type(allocator).__name__}, not an Allocator")
    return allocator


def create_limited(name: str, device: int | None, limit: int | str | None) -> Allocator:
    """Make an allocator by name, with a limit unless `limit` is None."""
    if _look_up(name)[0] is MemPool:  # The driver fixes a pool's limit when it is made.
        return MemPool(device, limit=limit)
    allocator = create_allocator(name, device)
    if limit is not None:
        if not isinstance(allocator, Arena):
            raise ValueError(f"the allocator {name!r} takes no limit")
        allocator.limit = limit
    return allocator


def memory_type_of_name(name: str) -> str:
    """The memory type that a name reports, without making its allocator."""
    memory_type = _look_up(name)[1]
    return _check_memory_type(memory_type()) if callable(memory_type) else memory_type


def _look_up(name: str) -> tuple[_Factory, str | Callable[[], str]]:
    if name not in _registered:
        _discover()
    if name not in _registered:
        raise ValueError(f"no allocator is named {name!r}; the names are {', '.join(allocator_names())}")
    return _registered[name]


def _discover() -> None:
    """Register the entry points, once. One that is broken is left out with a warning."""
    global _discovered
    with _discovery:
        if _discovered:
            return
        _discovered = True  # Already now: a package may ask for names while it is being loaded.
        from importlib.metadata import entry_points

        for point in entry_points(group="cymempool.allocators"):
            try:
                factory = point.load()
                if not hasattr(factory, "memory_type"):
                    raise TypeError("its factory has no memory_type attribute")
                register_allocator(point.name, factory, memory_type=factory.memory_type)
            except Exception as error:
                _warn(f"ignoring the entry point '{point.name} = {point.value}': {error}")


def _warn(message: str) -> None:
    import warnings

    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _check_memory_type(memory_type: str) -> str:
    if memory_type not in _MEMORY_TYPES:
        raise ValueError(f"a memory type is one of {', '.join(_MEMORY_TYPES)}, not {memory_type!r}")
    return memory_type


def _device_arena(device: int | None) -> Arena:
    if device == HOST:
        raise ValueError("'cuda-arena' needs a device; the arena on the host is 'host-arena'")
    return Arena(device)


def _async_label() -> str:
    label = os.environ.get("UCX_CUDA_COPY_ASYNC_MEM_TYPE", "").strip().lower() or "cuda"
    if label not in ("cuda", "cuda-managed"):
        _warn(f"ignoring UCX_CUDA_COPY_ASYNC_MEM_TYPE={label!r}: it can be cuda or cuda-managed")
        return "cuda"
    return label


def _register_plain(memory_type: str) -> None:
    def factory(device: int | None) -> Allocator:
        from cymempool._allocators.plain import PlainAllocator

        return PlainAllocator(memory_type, device)

    register_allocator(memory_type, factory, memory_type=memory_type)


register_allocator("host", lambda _: HostAllocator(), memory_type="host")
register_allocator("host-arena", lambda _: Arena(HOST), memory_type="host")
_register_plain("cuda")
register_allocator(
    "cuda-async", lambda device: AsyncAllocator(device, label=_async_label()), memory_type=_async_label
)
register_allocator("cuda-pool", MemPool, memory_type="cuda")
register_allocator("cuda-arena", _device_arena, memory_type="cuda")
_register_plain("cuda-managed")
_register_plain("cuda-pinned")
register_allocator("pinned-arena", lambda _: Arena(HOST, pinned=True), memory_type="cuda-pinned")
