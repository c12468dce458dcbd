"""Runs a job on Kubernetes: a supervisor in a Job of its own, which starts one pod for each node."""
