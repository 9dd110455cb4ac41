"""`eval`: checkpoints side by side, on text and on lm-eval's tasks."""
