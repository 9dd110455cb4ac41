"""Generation: a scheduler over a paged cache, a sampler, and the model that users hold."""
