"""Matmuls and attention behind one interface: `reference` in torch, `cpu` in C++, `triton` and `humming` for GPUs."""
