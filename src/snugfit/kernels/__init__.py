"""Linear layers and attention behind one interface: `reference` in torch, `cpu` in C++ and `triton` for GPUs."""
