"""Processes that run one model together: starting them, and what passes between them."""
