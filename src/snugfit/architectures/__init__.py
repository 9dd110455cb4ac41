"""Describes a model without its weights: its dimensions, and transformers' definition of it on the meta device."""
