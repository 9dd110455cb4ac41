"""What a chat template takes, and how a model's answer is read back into reasoning, text and tool calls."""
