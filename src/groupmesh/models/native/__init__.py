"""Kernels in C for a CPU, which are compiled on the machine that runs them."""
