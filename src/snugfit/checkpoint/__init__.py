"""A checkpoint's files: config, safetensors headers, streamed reads and writes, side files."""
