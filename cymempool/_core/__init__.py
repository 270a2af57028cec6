"""What every allocator shares: the contract, buffers, alignment, statistics and deferred frees."""
