"""Checks and helpers that tox runs. None of this is installed."""
