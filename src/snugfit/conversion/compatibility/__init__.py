"""What each format can hold and each engine can load, and the moves from a checkpoint to either. No torch."""
