"""Nodes as Slurm batch jobs, one for each node, so that a job can grow, shrink and lose any of them."""
