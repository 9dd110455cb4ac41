"""`snugfit serve`: OpenAI's API, the LLaVA worker protocol and a chat page, over one engine."""
