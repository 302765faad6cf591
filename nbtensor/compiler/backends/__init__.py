"""What runs a plan: machine code, CUDA kernels, or NumPy."""
