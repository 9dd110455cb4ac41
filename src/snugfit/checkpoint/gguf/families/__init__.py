"""The keys of a config that are particular to a family. Each function also gets those that all have."""
