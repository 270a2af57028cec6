"""What the page's chart and the matplotlib plot have in common."""

LAYER_COLOURS = ("#3b82c4", "#e8912d", "#3aa374", "#c9699f", "#7cc4ea", "#c9b52f", "#8d8d99")

_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def axis_unit(top: int) -> tuple[str, int]:
    """Return the name and size of the unit for an axis that reaches `top` bytes."""
    power = max(top.bit_length() - 1, 0) // 10
    return _UNITS[power], 1 << (10 * power)
