from typing import final

import numpy as np
from numpy.typing import NDArray

from cymempool._execution.context import ExecutionContext

@final
class Player:
    def __init__(self, events: NDArray[np.void], contexts: list[ExecutionContext]) -> None: ...
    @property
    def position(self) -> int: ...
    def play(self, count: int) -> None: ...
    def close(self) -> None: ...
