"""Puts PyTorch's CUDA tensors on the registered pools."""

import ctypes
import functools
import gc
import importlib
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from cymempool._base.constants import HOST
from cymempool._base.errors import Error, UnsupportedError
from cymempool._core.out_of_memory import caches
from cymempool._trace.stacks import read_nodes_with
from cymempool.integrations._bridge.build import BuildError, load
from cymempool.integrations._launcher import note_process_group
from cymempool.integrations._torch import allocation, hooks, ipc, plain, settings
from cymempool.integrations._torch.build import recipe_for, target_of
from cymempool.integrations._torch.streams import add_external_stream
from cymempool.integrations._versions import release_of

__all__ = ["install"]

# What PyTorch 2.1 and 2.2, and then 2.0, call these plain hooks. Each is passed the device first.
_EARLIER_SETTERS = {
    "set_begin_allocate_to_pool": ("set_begin_allocate_stream_to_pool", "set_capture_begin_fn"),
    "set_end_allocate_to_pool_fn": ("set_end_allocate_stream_to_pool_fn", "set_capture_ended_fn"),
}

_lock = threading.Lock()
_installed = False
_warned = False


def install() -> None:
    """Make PyTorch allocate from each device's registered pool, for the rest of the process.

    Tensors that exist stay valid. It starts no driver, and repeating it does nothing. The
    first call compiles a small C++ bridge, and warns of what is lost if it cannot.
    """
    torch = importlib.import_module("torch")
    if torch.version.cuda is None:
        raise UnsupportedError(f"PyTorch {torch.__version__} was built without CUDA")
    _prepare()()


def _prepare() -> Callable[[], None]:
    torch = importlib.import_module("torch")
    # A build with no CUDA has nothing to take over, and must not stop the other libraries from sharing.
    if _installed or torch.version.cuda is None:
        return lambda: None
    _check_order(torch)
    settings.read_environment()
    target = target_of(torch)
    try:
        switch = _with_bridge(torch, load(recipe_for(target)))
    except BuildError as error:
        switch = _with_plain_hooks(torch, error, release_of(target.version))

    def commit() -> None:
        global _installed
        with _lock:
            if not _installed:
                switch()
                _watch_process_groups()
                settings.watch_tuning(torch._C)
                _installed = True

    return commit


def _check_order(torch: Any) -> None:
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        raise Error(
            f"PyTorch already has another allocator ({backend}): do not install that one, and do not name "
            "a backend in PYTORCH_CUDA_ALLOC_CONF"
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Error("cannot install while PyTorch is capturing a graph; install before the capture")


def _started_devices(torch: Any) -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [device for device in range(count) if torch._C._cuda_hasPrimaryContext(device)]


def _with_bridge(torch: Any, bridge: ctypes.PyDLL) -> Callable[[], None]:
    fractions = {}
    for device in _started_devices(torch):
        with torch.cuda.device(device):
            if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
                fractions[device] = fraction

    def switch() -> None:
        for device in fractions:  # PyTorch's allocator would hold the private pools to it for good.
            with torch.cuda.device(device):
                torch.cuda.set_per_process_memory_fraction(1.0, device)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        bridge.cymempool_install(ctypes.c_void_p(hooks.table_address()))
        for device, fraction in fractions.items():
            allocation.note_fraction(fraction, device)
        read_nodes_with(ctypes.cast(bridge.cymempool_read_node, ctypes.c_void_p).value or 0)
        caches.append(bridge.cymempool_shed_private_pools)
        ipc.take_over(torch)
        _watch_failed_captures(torch, bridge.cymempool_end_failed_capture)
        _watch_external_streams(torch)
        if hasattr(torch.cuda, "GreenContext"):
            _watch_green_contexts(torch.cuda.GreenContext)

    return switch


def _watch_failed_captures(torch: Any, end_failed_capture: Callable[[], object]) -> None:
    """PyTorch would keep such a capture's pool for good, and its announcement would never end."""

    def guarded(step: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(step)
        def step_or_clean_up(*arguments: object, **options: object) -> None:
            try:
                step(*arguments, **options)
            except BaseException:
                if torch.cuda.is_initialized():
                    end_failed_capture()
                raise

        return step_or_clean_up

    graph = torch.cuda.CUDAGraph
    graph.capture_begin, graph.capture_end = guarded(graph.capture_begin), guarded(graph.capture_end)


def _watch_process_groups() -> None:
    """Ranks that a program starts for itself have no launcher, and only `torch.distributed` knows of them."""
    groups: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(groups, "_update_default_pg"):
        return
    update = groups._update_default_pg

    def note(group: Any) -> None:
        if group is not None:
            note_process_group(group.rank(), group.size())

    @functools.wraps(update)
    def update_and_note(group: Any) -> None:
        update(group)
        note(group)

    groups._update_default_pg = update_and_note
    note(groups.GroupMember.WORLD)


def _watch_external_streams(torch: Any) -> None:
    """The bridge sees an external stream only if it allocates, and one that only reads counts too."""
    create = torch.cuda.Stream.__new__

    def note(stream: Any) -> Any:
        if stream.stream_id > 2 and stream.stream_id % 2 == 0:  # The id of an external stream is its handle.
            add_external_stream(stream.stream_id, stream.device_index)
        return stream

    @functools.wraps(create)
    def create_and_note(*arguments: object, **options: object) -> Any:
        return note(create(*arguments, **options))

    torch.cuda.Stream.__new__ = staticmethod(create_and_note)
    for earlier in gc.get_objects() if torch.cuda.is_initialized() else ():
        if issubclass(type(earlier), torch.cuda.Stream):
            note(earlier)


def _watch_green_contexts(kind: Any) -> None:
    """A green context has streams that PyTorch does not show, its own default stream among them."""

    def noting(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def note_and_make(*arguments: object, **options: object) -> Any:
            add_external_stream(0, HOST)
            return make(*arguments, **options)

        return note_and_make

    if "__init__" in vars(kind):
        kind.__init__ = noting(kind.__init__)
    else:  # In earlier releases the class is made in C++, and only by this function.
        kind.create = staticmethod(noting(kind.create))


def _name_capturing_streams(torch: Any) -> None:
    graph = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    def announce(is_capturing: bool) -> None:
        stream = torch.cuda.current_stream()
        plain.announce_stream(stream.cuda_stream, stream.device_index, is_capturing)

    @functools.wraps(begin)
    def announce_and_begin(*arguments: object, **options: object) -> None:
        announce(True)
        try:
            begin(*arguments, **options)
        except BaseException:
            announce(False)
            raise

    @functools.wraps(end)
    def end_and_announce(*arguments: object, **options: object) -> None:
        try:
            end(*arguments, **options)
        finally:
            if not torch.cuda.is_current_stream_capturing():
                announce(False)

    graph.capture_begin, graph.capture_end = announce_and_begin, end_and_announce


def _with_plain_hooks(torch: Any, cause: BuildError, release: tuple[int, ...]) -> Callable[[], None]:
    global _warned
    if torch.cuda.is_initialized():
        raise Error(
            f"PyTorch has already started CUDA, and the bridge that could still replace its allocator cannot "
            f"be built ({cause}): install cymempool before the first use of torch.cuda, or start the program "
            f"with `cymempool run`. {cause.advice}."
        )
    if not _warned:
        warnings.warn(
            f"cymempool cannot build its bridge to PyTorch ({cause}), so it uses PyTorch's plain hooks. "
            "Memory statistics, snapshots, tensor IPC, cudnn.benchmark, torch.cuda.MemPool and "
            "mode='reduce-overhead' will raise, the profiler and the stream sanitizer will see no "
            "allocation, out-of-memory observers and PYTORCH_NO_CUDA_MEMORY_CACHING will have no effect, "
            "graphs will not share memory, and running out of memory will be a RuntimeError and not a "
            f"torch.OutOfMemoryError. {cause.advice}.",
            RuntimeWarning,
            stacklevel=4,
        )
        _warned = True
    throw_runtime_error = ctypes.CDLL("libstdc++.so.6")["_ZSt21__throw_runtime_errorPKc"]
    addresses = plain.addresses(ctypes.cast(throw_runtime_error, ctypes.c_void_p).value or 0)
    allocator = torch._C._cuda_customAllocator(addresses.pop("allocate"), addresses.pop("deallocate"))
    for setter, address in addresses.items():
        names = (setter, *_EARLIER_SETTERS.get(setter, ()))
        getattr(allocator, next((name for name in names if hasattr(allocator, name)), setter))(address)

    def end_failed_capture() -> None:
        if not torch.cuda.is_current_stream_capturing():
            plain.end_failed_capture()

    def switch() -> None:
        settings.told_of_peers = False
        add_external_stream(0, HOST)  # These hooks are not told of PyTorch's streams.
        torch._C._cuda_changeCurrentAllocator(allocator)
        _name_capturing_streams(torch)
        if release < (2, 13):  # Later ones call the hook themselves.
            _watch_failed_captures(torch, end_failed_capture)

    return switch
