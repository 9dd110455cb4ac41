"""Options, quantization schemes, and the constants that the engine and the planner share."""
