"""Plans memory: the device of each part of a model, and the size of the KV cache. It needs no torch."""
