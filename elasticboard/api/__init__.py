"""The public Python API. Panel and pandas are loaded only when something is displayed or tabulated."""

from elasticboard.api.cluster import LocalCluster
from elasticboard.api.job import Job, compare, jobs, open
from elasticboard.api.kube import KubeCluster
from elasticboard.api.slurm import SlurmCluster
from elasticboard.events import Finding
from elasticboard.launcher import LaunchError
from elasticboard.log import LogError
from elasticboard.reading.feed import CommandError
from elasticboard.server.process import ServeError

__all__ = [
    "CommandError",
    "Finding",
    "Job",
    "KubeCluster",
    "LaunchError",
    "LocalCluster",
    "LogError",
    "ServeError",
    "SlurmCluster",
    "compare",
    "jobs",
    "open",
]
