"""The mathematics of quantization, on plain tensors. docs/method.md explains it."""
