"""Allocation traces: recording, reading, replaying and reporting."""
