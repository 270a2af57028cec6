"""Controls that only the simulated driver has.

Functions are named plainly, with no `_v2`. Calls made through `tests.support.driver` are not counted, never
fail by injection and run no hook. None of the controls starts the driver.
"""

import ctypes
import json
from collections.abc import Callable, Iterable
from ctypes import c_int64, c_size_t, c_uint64, c_void_p

from tests.support import driver

# Nothing can be undone without these, so a test that fails each call in turn spares them.
IRREVERSIBLE = ["cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"]

ATTRIBUTES = {
    "peer_access": -1,
    "integrated": 18,
    "managed_memory": 83,
    "concurrent_managed_access": 89,
    "virtual_memory": 102,
    "exportable_pages": 103,
    "rdma_pages": 110,
    "memory_pools": 115,
    "rdma": 116,
    "pool_handle_types": 119,
    "host_numa_pages": 141,
    "host_numa_pools": 142,
    "host_pools": 144,
    "host_pages": 145,
}
ERRORS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "DEINITIALIZED": 4,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_CONTEXT": 201,
    "INVALID_HANDLE": 400,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "LAUNCH_FAILED": 719,
    "NOT_SUPPORTED": 801,
    "UNKNOWN": 999,
}

_SETTLE_SECONDS = 10
_NEVER_BY_CHANCE = ("cuGetErrorName", "cuGetErrorString", "cuGetProcAddress")
_hooks: list[object] = []  # The driver may be inside one at any time, so none is ever dropped.


def active() -> bool:
    """Tell whether this process's driver is the simulation."""
    try:
        return hasattr(driver.library(), "simLive")
    except OSError:
        return False


def settle() -> None:
    """Finish all work that no gate holds back, callbacks and user objects' destructors included."""
    if not driver.library().simSettle(_SETTLE_SECONDS):
        raise TimeoutError(f"a driver callback is still running after {_SETTLE_SECONDS} s")


def live() -> dict[str, int]:
    """Settle, then count live objects and bytes.

    Default pools, their idle memory, and the pinned memory of `tests.support.driver` are left out.
    """
    settle()
    text = ctypes.create_string_buffer(2048)
    driver.library().simLive(text, c_size_t(len(text)))
    return json.loads(text.value)


def calls(name: str | None = None) -> int:
    """Return how often that function, or any, has been called."""
    return _wide("simCalls")(name and _function_name(name))


class Fault:
    """An injected fault. As a context manager it is disarmed on exit."""

    def __init__(self, number: int) -> None:
        self._number = c_uint64(number)

    @property
    def function(self) -> str | None:
        """The first function that it made fail, if any."""
        name = ctypes.create_string_buffer(64)
        driver.library().simFaultFiredOn(self._number, name, c_size_t(len(name)))
        return name.value.decode() or None

    @property
    def fired(self) -> bool:
        """Whether it has made a call fail."""
        return self.function is not None

    def __enter__(self) -> "Fault":
        return self

    def __exit__(self, *exception: object) -> None:
        driver.library().simDisarmFault(self._number)


def fail(
    name: str | None, code: int | str, *, after: int = 0, times: int | None = 1, spare: Iterable[str] = ()
) -> Fault:
    """Let `after` calls of a function pass, on any thread, then make `times` of them (None: all) fail.

    A failed call returns `code` (a number, or a key of `ERRORS`) and does nothing. A `name` of None means
    any function but those in `spare` and those that look up functions and errors.
    """
    spared = b" ".join(_function_name(function) for function in (*spare, *_NEVER_BY_CHANCE))
    return Fault(
        _wide("simAddFault")(
            _function_name(name) if name else b"",
            b" " + spared + b" ",
            _code(code),
            c_int64(after),
            c_int64(-1 if times is None else times),
        )
    )


def before(name: str, callback: Callable[[], object]) -> None:
    """Run `callback` once, at the start of the next call of that function, on the thread that calls it.

    The simulation's lock is not held, so the callback may use the driver or wait for other threads.
    """
    hook = ctypes.CFUNCTYPE(None)(callback)
    _hooks.append(hook)
    driver.library().simAddHook(_function_name(name), hook)


def clear_faults() -> None:
    """Disarm every fault, and drop the callbacks of `before` that have not run."""
    driver.library().simClearFaults()


def set_attribute(device: int, attribute: int | str, value: int) -> None:
    """Change a device attribute (a number, or a key of `ATTRIBUTES`). What it denies is then refused."""
    number = ATTRIBUTES[attribute] if isinstance(attribute, str) else attribute
    driver.library().simSetAttribute(device, number, int(value))


def clear_attributes() -> None:
    """Undo every `set_attribute`."""
    driver.library().simClearAttributes()


def fail_stream(stream: driver.StreamLike, code: int | str = "ILLEGAL_ADDRESS", device: int = 0) -> None:
    """Queue work that fails. From then on its whole context returns `code`, so use a subprocess."""
    with driver.on(stream, device) as handle:
        driver.check("fail_stream", driver.library().simFailStream(c_void_p(handle), _code(code)))


def _code(code: int | str) -> int:
    return ERRORS[code.removeprefix("CUDA_ERROR_")] if isinstance(code, str) else int(code)


def _function_name(name: str) -> bytes:
    """Refuse a name that no call would match: a test that relied on it could never fail."""
    if "_" in name or not any(hasattr(driver.library(), name + suffix) for suffix in ("", "_v2")):
        raise ValueError(f"{name!r} is not the plain name of a function of this simulated driver")
    return name.encode()


def _wide(name: str) -> Callable[..., int]:
    function = getattr(driver.library(), name)
    function.restype = c_uint64
    return function
