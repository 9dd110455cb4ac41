"""Tells whether a block computes just what the fused kernels do, by working their formula out beside it."""
