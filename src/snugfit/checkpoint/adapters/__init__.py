"""PEFT adapters as files: their config, their base model and their side files."""
