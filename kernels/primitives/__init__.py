"""The few operations that all features are made of, and the order book.

Each is written once, in a subset of Python that Numba compiles for the CPU and that
`warptape.kernels.gpu.translate` turns into CUDA C++. So both do the same sums in the same order.
"""
