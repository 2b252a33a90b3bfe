"""How kernels are compiled, and how they reach memory, each other and the C library.

All use of Numba's insides is here. tests/kernels/test_numba_internals.py says what it relies on.
"""
