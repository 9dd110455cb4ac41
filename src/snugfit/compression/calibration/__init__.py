"""Fits one block after another to the original's outputs, with its activations on disk."""
