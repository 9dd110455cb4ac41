"""What a model is made of: its dimensions, and transformers' definition of it without weights."""
