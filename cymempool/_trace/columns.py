"""The columns of a CSV log. Users keep these files, so docs/trace-formats.md is a promise about them."""

RMM_COLUMNS = ("Thread", "Time", "Action", "Pointer", "Size", "Stream")
REQUIRED_COLUMNS = ("Action", "Pointer", "Size", "Stream")

# RMM's parser wants the header on the first line and an event on every other, so the version is a column.
# Being last, it also shows that a row was written to its end.
FORMAT_COLUMN = "CymempoolFormat"
FORMAT_VERSION = 1
_BEFORE_STACKS = (*RMM_COLUMNS, "Library", "Device", "Reserved", "Capacity", "Site")
_AFTER_STACKS = ("Allocator", "OnHost", FORMAT_COLUMN)
COLUMNS = (*_BEFORE_STACKS, *_AFTER_STACKS)
# These are filled for a failure. Each is a field of `verdict.Shortage`.
REFUSAL_COLUMNS = {
    "Limit": "limit",
    "DeviceFree": "device_free",
    "Waiting": "waiting",
    "LibraryLimit": "library_limit",
    "LibraryUsed": "library_used",
    "Headroom": "headroom",
    "Asleep": "asleep",
    "Overflowed": "overflowed",
    "Overflow": "overflow",
    "OverflowRoom": "overflow_room",
}
COLUMNS_WITH_STACKS = (*_BEFORE_STACKS, "Stack", *REFUSAL_COLUMNS, *_AFTER_STACKS)

# A Stack cell is a number. At its first use in a log the frames follow it, each after this separator.
FRAME_SEPARATOR = "|"
