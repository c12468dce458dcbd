"""The only environment variables that reach the log."""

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


def recorded(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables of this environment that may be logged."""
    return {name: environment[name] for name in RECORDED_VARIABLES if name in environment}
