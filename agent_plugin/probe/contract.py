"""Defines the variables, file names and signals that the probe and the node monitor share.

They talk in lines of JSON over a Unix socket. `messages.py` defines what the probe sends, and
`requests.py` what the monitor does.
"""

import os
import signal

FOLDER_VARIABLE = "ELASTICBOARD_PROBE"  # the monitor's private folder
WORKER_VARIABLE = "ELASTICBOARD_WORKER"  # names one worker of one round; its children inherit it
CLAIMED_VARIABLE = "ELASTICBOARD_CLAIMED"  # set by a rank, so that its children know they are not one
RANK_PID_VARIABLE = "ELASTICBOARD_RANK_PID"  # by which a rank knows itself again after an exec
SPARE_VARIABLE = "ELASTICBOARD_SPARE"  # the descriptor on which a warm spare waits
WATCH_VARIABLE = "ELASTICBOARD_WATCH"  # equals the folder where no agent of ours names the workers
OFF_VARIABLE = "ELASTICBOARD_PROBE_OFF"  # the user's: names of patches to leave out, or `all`
METRICS = "metrics"  # as one of those names, it leaves out every patch that measures
RELAYED_VARIABLE = "ELASTICBOARD_RELAYED"  # the worker whose output passes through the node's relay
RELAYED_FILES_VARIABLE = "ELASTICBOARD_RELAYED_FILES"  # the inodes of its pipes that stand in for files
SOCKET = "socket"
OUTPUT_SOCKET = "output"  # the relay's

# (number, count) of a scheduler's tasks. Each may be a rank, or a launcher of ranks.
TASK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
IDENTITY_VARIABLES = ("LOCAL_RANK", *(number for number, _ in TASK_VARIABLES))
PLACEMENT_VARIABLES = (
    *(name for pair in TASK_VARIABLES for name in pair),
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
)

# The lines of an exit file: one of these, and the exit code or the sender's pid.
REAPED, SIGNALLED = "reaped", "signalled"

# Slurm and Lightning use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = int(getattr(signal, "SIGRTMIN", signal.SIGXFSZ - 9)) + 9


def switched_off() -> set[str]:
    """Returns the names of the patches that the user has switched off."""
    return set(os.environ.get(OFF_VARIABLE, "").replace(",", " ").split())


def stack_file(folder: str, worker: str) -> str:
    """Returns where a worker and its children write their stack on STACK_SIGNAL."""
    return f"{folder}/{worker}.stack"


def crash_file(folder: str, pid: int) -> str:
    """Returns where a process writes its stacks on a fatal signal."""
    return f"{folder}/{pid}.crash"


def exit_file(folder: str, target: int) -> str:
    """Returns where a launcher notes a process's exit and signals. A negative target is a group."""
    return f"{folder}/{target}.exit"


def journal_file(folder: str, worker: str, token: str) -> str:
    """Returns where a worker notes the files that one call of the save function changes."""
    return f"{folder}/{worker}.{token}.journal"
