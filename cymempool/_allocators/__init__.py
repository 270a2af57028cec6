"""The allocators, and the registry of their names."""
