"""What a PEFT adapter does to each parameter of a model, merged or not."""
