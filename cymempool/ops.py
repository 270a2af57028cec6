"""The constructors of device operations. Whatever an op allocates comes from the context that it runs in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from cymempool._base.constants import HOST
from cymempool._driver.device import device_count
from cymempool._execution import copies
from cymempool._execution.context import ExecutionContext
from cymempool._execution.functions import call_function
from cymempool._execution.layout import ShapeLike, check_layout, element_bytes
from cymempool._execution.op import DeviceOp, check_callable, check_op, new_op
from cymempool._execution.run import Run, Steps
from cymempool._execution.tensor import Tensor, check_tensor

__all__ = [
    "copy",
    "copy_into",
    "empty",
    "from_host",
    "full",
    "ones",
    "to_host",
    "value",
    "with_context",
    "zeros",
    "zip",
]

_T = TypeVar("_T")


def value(x: _T) -> DeviceOp[_T]:
    """An op that does no work and gives `x`."""

    def body(run: Run) -> Steps[_T]:
        yield from ()
        return x

    return new_op(body)


def with_context(fn: Callable[[ExecutionContext], _T]) -> DeviceOp[_T]:
    """An op that gives `fn(context)`. `fn` queues its own work on `context.stream`.

    `fn`, all that it refers to, and its result are kept alive until that work has finished. When
    the op is awaited and its pool is near its limit, `fn` runs on another thread, to spare the event loop.
    """
    check_callable(fn)
    return new_op(lambda run: call_function(run, fn))


def zip(*ops: DeviceOp[Any]) -> DeviceOp[tuple[Any, ...]]:
    """An op that runs `ops` from left to right, on one stream, and gives a tuple of their values."""
    devices = [check_op(op, "each argument of zip()")._device for op in ops]

    def body(run: Run) -> Steps[tuple[Any, ...]]:
        values = []
        for op in ops:
            values.append((yield op))
        return tuple(values)

    return new_op(body, max((device for device in devices if device is not None), default=None))


def empty(shape: ShapeLike, dtype: npt.DTypeLike = "float32") -> DeviceOp[Tensor]:
    """A new tensor, uninitialised."""
    layout = check_layout(shape, dtype)
    return new_op(lambda run: copies.create(run, layout, None))


def zeros(shape: ShapeLike, dtype: npt.DTypeLike = "float32") -> DeviceOp[Tensor]:
    """A new tensor of zeros."""
    layout = check_layout(shape, dtype)
    return new_op(lambda run: copies.create(run, layout, b"\0"))


def ones(shape: ShapeLike, dtype: npt.DTypeLike = "float32") -> DeviceOp[Tensor]:
    """A new tensor of ones."""
    return full(shape, 1, dtype)


def full(shape: ShapeLike, fill_value: object, dtype: npt.DTypeLike = "float32") -> DeviceOp[Tensor]:
    """A new tensor with `fill_value` in every element."""
    layout = check_layout(shape, dtype)
    element = element_bytes(fill_value, layout)
    return new_op(lambda run: copies.create(run, layout, element))


def from_host(array: npt.ArrayLike) -> DeviceOp[Tensor]:
    """A new tensor with the shape, dtype and contents that `array` has when the op runs."""
    source = np.asarray(array)
    layout = check_layout(source.shape, source.dtype)

    def body(run: Run) -> Steps[Tensor]:
        contents = yield from copies.read_array(run, source, layout)  # before any wait for the pool
        target = yield from copies.create(run, layout, None)
        yield from copies.copy_bytes(run, target.buffer, contents)
        return target

    return new_op(body)


def to_host(tensor: Tensor) -> DeviceOp[npt.NDArray[Any]]:
    """A NumPy copy of a tensor. A bfloat16 comes as its bits, in uint16.

    A function chained after it is called only once the data has arrived.
    """
    check_tensor(tensor, "the argument of to_host()")
    return new_op(lambda run: copies.download(run, tensor), _device_for(tensor))


def copy(tensor: Tensor) -> DeviceOp[Tensor]:
    """A new tensor with the contents of `tensor`, from the op's pool and on the op's device."""
    check_tensor(tensor, "the argument of copy()")
    return new_op(lambda run: copies.duplicate(run, tensor), _device_for(tensor))


def copy_into(destination: Tensor, source: Tensor | npt.NDArray[Any]) -> DeviceOp[Tensor]:
    """Overwrite `destination` with a tensor or a NumPy array of its shape and dtype, and give it."""
    check_tensor(destination, "the destination")
    if not isinstance(source, np.ndarray):
        check_tensor(source, "a source that is not a NumPy array")
    layout = check_layout(source.shape, source.dtype)
    if layout != destination._layout:
        raise ValueError(f"cannot copy {layout} into {destination._layout}: shape and dtype must be the same")
    if destination.buffer._readonly:
        raise ValueError("the destination is read-only")

    def body(run: Run) -> Steps[Tensor]:
        if isinstance(source, Tensor):
            contents = source.buffer
        else:
            contents = yield from copies.read_array(run, source, layout)
        yield from copies.copy_bytes(run, destination.buffer, contents)
        run.lead(destination.buffer.stream)
        return destination

    return new_op(body, _device_for(destination, source))


def _device_for(*operands: object) -> int | None:
    """The device of the first tensor that is on one. Any stream can copy host memory."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand.buffer.device != HOST:
            return operand.buffer.device
    return None if device_count() else HOST
