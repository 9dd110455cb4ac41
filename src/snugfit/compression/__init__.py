"""`compress`: plans the job, quantizes the model block by block, writes it and verifies it."""
