"""Reads and writes a checkpoint's files: the config, safetensors shards, tokenizer files and snugfit.json."""
