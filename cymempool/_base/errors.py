"""The exceptions that cymempool raises."""

from __future__ import annotations

TYPE_CHECKING = False  # importing typing would double the import time of the package
if TYPE_CHECKING:
    from typing import Any


class Error(Exception):
    """Base of every cymempool error. A wrong argument is a plain `TypeError` or `ValueError`."""


class CudaError(Error):
    """The driver function `call` failed with the result `code`, which `cuda.h` calls `name`."""

    def __init__(self, code: int, name: str, call: str) -> None:
        super().__init__(f"{call} failed with {name} ({code})")
        self.code = code
        self.name = name
        self.call = call

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.code, self.name, self.call), vars(self)


class OutOfMemoryError(Error, MemoryError):
    """`requested` bytes could not be had.

    `stats` is the allocator's `Stats` at that moment. `device_free` is what the device had free,
    or None for host memory.
    """

    def __init__(self, message: str, requested: int, stats: Any, device_free: int | None) -> None:
        super().__init__(message)
        self.requested = requested
        self.stats = stats
        self.device_free = device_free

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.requested, self.stats, self.device_free), vars(self)


class DeviceMismatchError(Error, ValueError):
    """Something on device `actual` was given where device `expected` is needed."""

    def __init__(self, message: str, expected: int, actual: int) -> None:
        super().__init__(message)
        self.expected = expected
        self.actual = actual

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.expected, self.actual), vars(self)


class NoDeviceError(Error):
    """There is no CUDA driver, or it shows no device."""


class UnsupportedError(Error):
    """The header that cymempool was built with, the driver or the device lacks a feature."""


class ClosedError(Error, ValueError):
    """A closed allocator or buffer was used."""


class NoSuchDeviceError(NoDeviceError, ValueError):
    """An ordinal names none of the devices that exist."""


def describe_device(device: int) -> str:
    """Name a device in a message."""
    return f"device {device}" if device >= 0 else "the host"


def device_mismatch(given: str, actual: int, receiver: str, expected: int) -> DeviceMismatchError:
    """The error for a `given` thing whose device is not that of the `receiver`."""
    return DeviceMismatchError(
        f"the {given} is for {describe_device(actual)}, but the {receiver} is for "
        f"{describe_device(expected)}",
        expected,
        actual,
    )
