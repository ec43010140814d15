"""The CPU kernels: one matrix in each SIMD lane. Importing any of them imports numba."""
