"""The proof: measure a checkpoint beside its source, then judge the figures."""
