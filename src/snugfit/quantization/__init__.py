"""The mathematics of quantization on plain tensors: grids, round-to-nearest and the GPTQ solver of docs/method.md."""
