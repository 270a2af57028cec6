"""Errors, sizes, locks and containers. Knows nothing of CUDA."""
