"""`compress`: settle what can be settled, quantize block by block, write, and prove."""
