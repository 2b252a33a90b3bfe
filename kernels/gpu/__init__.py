"""The GPU back end: a program becomes fused CUDA C++, compiled and launched through CuPy."""
