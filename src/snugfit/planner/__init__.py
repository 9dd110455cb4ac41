"""Sizes and budgets in, a place for every part out. It is arithmetic, and needs no torch."""
