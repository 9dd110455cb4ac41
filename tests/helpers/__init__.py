"""The tiny models, mock servers and reference computations that several test files use."""
