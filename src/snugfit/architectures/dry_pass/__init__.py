"""Runs a model on a few tokens without its weights, to learn its structure and which fast paths are right for it."""
