"""The CUDA driver: generated declarations, devices, streams and events."""
