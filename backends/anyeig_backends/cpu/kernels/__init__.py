"""The CPU kernels, written in the vector type of `simd`. Importing any of them imports numba."""
