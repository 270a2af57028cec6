"""RMM's Python objects for the native resource. RMM offers no constructor that takes one from C++."""

import ctypes
from typing import Any

from cymempool.integrations._bridge.build import BuildError, load
from cymempool.integrations._rmm import hooks
from cymempool.integrations._rmm.build import recipe_for, target_of

_FIELD_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)  # after Cython's method table


def native_resources(rmm: Any, count: int) -> list[object]:
    """One for each of so many devices. It is a `BuildError` if this RMM cannot have them."""
    bridge = load(recipe_for(target_of(rmm)))
    _check_layout(rmm, bridge)
    purpose = "The pool that cymempool has for a device, at the time of each allocation."
    kind = type("CymempoolResource", (rmm.mr.DeviceMemoryResource,), {"__doc__": purpose})
    resources = [kind() for _ in range(count)]
    for device, resource in enumerate(resources):
        bridge.cymempool_fill(_field_of(resource), ctypes.c_void_p(hooks.table_address()), device)
    return resources


def _check_layout(rmm: Any, bridge: ctypes.PyDLL) -> None:
    """The bridge must agree with RMM on the size of the field, and on whether it is empty or filled."""
    empty, filled = rmm.mr.DeviceMemoryResource(), rmm.mr.CudaMemoryResource()
    if (
        type(empty).__basicsize__ != _FIELD_OFFSET + bridge.cymempool_field_size()
        or bridge.cymempool_is_filled(_field_of(empty))
        or not bridge.cymempool_is_filled(_field_of(filled))
    ):
        cause = f"the DeviceMemoryResource of RMM {rmm.__version__} has an unknown layout"
        raise BuildError(cause, "A later cymempool may know it")


def _field_of(resource: object) -> ctypes.c_void_p:
    return ctypes.c_void_p(id(resource) + _FIELD_OFFSET)
