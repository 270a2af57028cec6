"""Shapes and element types."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Final, Literal, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from cymempool._base.sizes import as_integer

BFLOAT16: Final = "bfloat16"
DType: TypeAlias = np.dtype[Any] | Literal["bfloat16"]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

_MOST_DIMENSIONS = 32  # what every supported NumPy takes
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}  # DLPack's, by NumPy's kind
_BFLOAT16_ELEMENT = (4, 16)
_DLPACK_TYPES: dict[tuple[int, int], DType] = {
    (_TYPE_CODES[dtype.kind], 8 * dtype.itemsize): dtype for dtype in map(np.dtype, "?bhiqBHIQefdFD")
} | {_BFLOAT16_ELEMENT: BFLOAT16}


class Layout(NamedTuple):
    """A checked shape and dtype, in C order."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def host_dtype(self) -> np.dtype[Any]:
        """How NumPy sees an element: a bfloat16 is its bits."""
        return np.dtype("uint16") if isinstance(self.dtype, str) else self.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return math.prod(self.shape) * self.host_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}"


def check_layout(shape: ShapeLike, dtype: npt.DTypeLike) -> Layout:
    """Return the layout that a caller's arguments mean."""
    layout = Layout(_as_extents(shape), _check_dtype(dtype))
    if any(extent < 0 for extent in layout.shape):
        raise ValueError(f"a shape has no negative extent, but {layout.shape} does")
    if math.prod(extent or 1 for extent in layout.shape) * layout.host_dtype.itemsize >> 63:
        raise ValueError(f"the shape {layout.shape} of {layout.dtype} overflows: it is 2**63 bytes or more")
    return layout


def reshaped(layout: Layout, shape: ShapeLike) -> Layout:
    """The same elements in another shape, in which one extent may be -1."""
    asked = extents = _as_extents(shape)
    count, known = math.prod(layout.shape), -math.prod(extents)
    if extents.count(-1) == 1 and known > 0:
        extents = tuple(count // known if extent == -1 else extent for extent in extents)
    if math.prod(extents) != count or min(extents, default=0) < 0:
        raise ValueError(f"cannot reshape {layout.shape} to {asked}: they differ in the number of elements")
    return check_layout(extents, layout.dtype)


def element_bytes(value: Any, layout: Layout) -> bytes:
    """One element that holds `value`, as it lies in memory."""
    is_bfloat16 = isinstance(layout.dtype, str)
    if value is None:  # NumPy would make it a NaN
        raise TypeError("the fill value must be a scalar, not None")
    unfit = ValueError(f"{value!r} does not fit in {layout.dtype}")
    dtype = np.dtype("float32") if is_bfloat16 else layout.host_dtype
    if dtype.kind in "iuf" and np.iscomplexobj(value):
        raise unfit
    try:
        with np.errstate(over="raise", invalid="raise", under="ignore"):
            element = np.array(value, dtype)
    except (OverflowError, FloatingPointError):
        raise unfit from None
    if element.ndim:
        raise ValueError(f"the fill value must be a scalar, not of shape {element.shape}")
    if dtype.kind in "iu" and int(element) != int(np.asarray(value)):  # NumPy wraps its own scalars round
        raise unfit
    if dtype.kind in "SU" and element != np.array(value, dtype.kind):  # and cuts text short
        raise unfit
    if not is_bfloat16:
        return element.tobytes()
    bits = int(element.view("uint32"))
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if np.isfinite(element) and nearest_even & 0x7FFF == 0x7F80:
        raise unfit
    return np.uint16(0x7FC0 if np.isnan(element) else nearest_even).tobytes()


def dlpack_element(dtype: DType) -> tuple[int, int]:
    """DLPack's type code and bits."""
    if isinstance(dtype, str):
        return _BFLOAT16_ELEMENT
    element = (_TYPE_CODES.get(dtype.kind, -1), 8 * dtype.itemsize)
    if element not in _DLPACK_TYPES or not dtype.isnative:
        raise BufferError(f"DLPack has no type for {dtype}")
    return element


def dtype_of_dlpack(code: int, bits: int, lanes: int) -> DType:
    """The dtype of a DLPack element."""
    if lanes != 1 or (code, bits) not in _DLPACK_TYPES:
        raise BufferError(f"there is no dtype for DLPack type code {code} with {lanes} lanes of {bits} bits")
    return _DLPACK_TYPES[code, bits]


def _as_extents(shape: ShapeLike) -> tuple[int, ...]:
    given = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if len(given) > _MOST_DIMENSIONS:
        raise ValueError(f"a shape has at most {_MOST_DIMENSIONS} dimensions, not {len(given)}")
    return tuple(as_integer(extent, "an extent of a shape") for extent in given)


def _check_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype == BFLOAT16:
        return BFLOAT16
    try:
        found: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None:
        raise TypeError(f"unknown dtype {dtype!r}: give a NumPy dtype, its name, or 'bfloat16'")
    if found.kind == "V" and found.name == BFLOAT16:  # from ml_dtypes
        return BFLOAT16
    if found.hasobject or found.itemsize == 0 or found.shape:
        raise TypeError(f"the dtype {found} is not one plain element of a fixed size")
    return found
