"""Checkpoint formats: `layouts` reads their headers without torch, and `codecs` their bytes."""
