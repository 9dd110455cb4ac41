"""Triton kernels. Only this package imports triton, which is an extra."""
