"""GGUF files, and how they hold a model of transformers. Nothing here needs torch."""
