"""Says what each format can hold and each engine can load, and plans conversions to either, without torch."""
