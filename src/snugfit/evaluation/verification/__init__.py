"""The proof: `verify`, which `compress` also ends with."""
