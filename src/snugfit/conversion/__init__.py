"""Converts checkpoints between formats, says which engines load them, and writes the output of `compress` too."""
