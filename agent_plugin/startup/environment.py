"""Lists the agent's flags and variables that may be logged. `probe/setup.py` lists those of a rank."""

import argparse
from collections.abc import Mapping

RECORDED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "OMP_NUM_THREADS",
    "SLURM_JOB_ID",
    "SLURM_NODEID",
    "TORCH_FR_BUFFER_SIZE",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_ENABLE_TIMING",
)
RECORDED_FLAGS = (
    *("monitor_interval", "start_method", "numa_binding", "redirects", "tee", "on_bad_node", "save_timeout"),
    *("warm_spares", "gpu_timing", "no_metrics", "no_output"),
)


def recorded_flags(args: argparse.Namespace) -> dict[str, str]:
    """Returns the values of those flags, by their spelling on the command line."""
    given = vars(args)
    return {f"--{name.replace('_', '-')}": str(given[name]) for name in RECORDED_FLAGS if name in given}


def recorded(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables of this environment that may be logged."""
    return {name: environment[name] for name in RECORDED_VARIABLES if name in environment}
