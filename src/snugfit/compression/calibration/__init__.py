"""Runs the calibration text through one block after another, and solves each block's layers from its activations."""
