"""The back end for NVIDIA GPUs: the same statements and fusion, written as CUDA C++.

plan         the kernels, the layout of the arena, and what cannot be compiled
products     finds the folds that are plain matrix products, for cuBLAS
expressions  the elementwise ops in C++
kernels      one kernel as one function
program      a whole program and the launches that make up a step, run through CuPy
"""
