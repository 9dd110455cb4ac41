"""Fills transformers' models with a checkpoint's weights, places them on devices, and prepares their inputs."""
