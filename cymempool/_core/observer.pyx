"""The listener to every allocator, and the names of those who allocate."""

OWNERS = ("cymempool", "compiled", "slab", "torch", "cupy", "numba", "cuda.core", "rmm")
