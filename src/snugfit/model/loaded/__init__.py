"""Writes a model that a Python program has loaded as a checkpoint, and leaves that model as it is."""
