"""Small helpers: errors, units, progress, and what this machine has."""
