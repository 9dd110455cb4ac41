"""`verify` checks that a checkpoint is sound and close to its source. `compress` ends with the same checks."""
