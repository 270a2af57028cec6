"""The columns of a CSV log. Users keep these files, so docs/tracing.md is a promise about them."""

RMM_COLUMNS = ("Thread", "Time", "Action", "Pointer", "Size", "Stream")
REQUIRED_COLUMNS = ("Action", "Pointer", "Size", "Stream")

# RMM's parser wants the header on the first line and an event on every other, so the version is a column.
# Being last, it also shows that a row was written to its end.
FORMAT_COLUMN = "CymempoolFormat"
FORMAT_VERSION = 1
COLUMNS = (*RMM_COLUMNS, "Library", "Device", "Reserved", "Capacity", "Site", "Allocator", FORMAT_COLUMN)
