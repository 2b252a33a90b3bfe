"""How kernels are compiled, and how they reach memory, each other and the C library."""
