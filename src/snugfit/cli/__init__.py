"""The `snugfit` command. Each subcommand imports the heavy libraries only when it runs."""
