"""Private. The `rlkit` command: argument parsing and printing, nothing else."""
