"""Applies adapters as the model runs, so that the base stays packed and several can share it."""
