"""Generation: the scheduler, the paged KV cache, the model runner, the sampler, and the `Model` that users hold."""
