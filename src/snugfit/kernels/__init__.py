"""Linear layers and attention behind one interface: `reference` in torch, and `cpu` in C++."""
