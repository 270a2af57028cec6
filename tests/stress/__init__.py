"""A seeded stress program: `python -m tests.stress --help`."""
