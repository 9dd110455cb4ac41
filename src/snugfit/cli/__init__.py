"""The `snugfit` command: flags and printing. Each subcommand imports the heavy libraries only when it runs."""
