"""humming-kernels' matmuls for NVIDIA GPUs. Only this package imports humming, which is the `cuda` extra."""
