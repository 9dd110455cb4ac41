"""Linear layers and attention behind one interface: `reference` in torch, `cpu` in C++ and `gpu` in Triton."""
