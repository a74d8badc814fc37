"""The decoder's operations on NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs."""
