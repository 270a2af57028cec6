"""The native memory resource for RMM: a C++ bridge, and the hooks that it calls."""
