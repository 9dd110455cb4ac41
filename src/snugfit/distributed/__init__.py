"""Starts the processes that run one model together, and carries the collectives between them."""
