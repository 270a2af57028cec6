from typing import Self, final

from typing_extensions import CapsuleType

def pack(
    holder: object,
    ptr: int,
    device: tuple[int, int],
    element: tuple[int, int],
    shape: tuple[int, ...],
    versioned: bool,
    readonly: bool,
    copied: bool,
) -> CapsuleType: ...

@final
class Unpacked:
    def __new__(cls, capsule: object) -> Self: ...
    @property
    def ptr(self) -> int: ...
    @property
    def device(self) -> tuple[int, int]: ...
    @property
    def element(self) -> tuple[int, int, int]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...] | None: ...
    @property
    def is_readonly(self) -> bool: ...

class BufferExporter:
    def __buffer__(self, flags: int, /) -> memoryview: ...
