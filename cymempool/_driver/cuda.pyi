from typing import Literal

HEADER_VERSION: int
LOCATION_LAYOUT: Literal["int", "union"]
HEADER_FEATURES: dict[str, bool]
