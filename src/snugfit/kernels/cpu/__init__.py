"""The C++ kernels in csrc/, and the weight layout that they compute from."""
