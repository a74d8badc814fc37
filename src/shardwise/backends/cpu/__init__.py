"""The decoder's operations as one recorded program of C++ kernels."""
