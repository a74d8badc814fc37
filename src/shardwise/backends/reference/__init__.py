"""The decoder's operations in plain PyTorch: the oracle for the other backends."""
