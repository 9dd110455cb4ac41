"""`convert`, and the output checkpoint that `compress` shares with it."""
