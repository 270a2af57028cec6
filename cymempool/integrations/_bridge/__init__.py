"""What the C++ bridges to PyTorch and RMM share."""
