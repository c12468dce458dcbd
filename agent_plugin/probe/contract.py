"""What the probe and the node monitor agree on.

They talk in lines of JSON over a Unix socket. The probe sends `hello`, `tick`, `snapshot`, `event` and
`ending` messages; the monitor sends the id of a snapshot that it wants.
"""

import signal

FOLDER_VARIABLE = "ELASTICBOARD_PROBE"  # the monitor's private folder
WORKER_VARIABLE = "ELASTICBOARD_WORKER"  # names one worker of one round; its children inherit it
CLAIMED_VARIABLE = "ELASTICBOARD_CLAIMED"  # set by a rank, so that its children know they are not one
SPARE_VARIABLE = "ELASTICBOARD_SPARE"  # the descriptor on which a warm spare waits
SOCKET = "socket"

# Slurm and Lightning use SIGUSR1 and SIGUSR2.
STACK_SIGNAL = int(getattr(signal, "SIGRTMIN", signal.SIGXFSZ - 9)) + 9


def stack_file(folder: str, worker: str) -> str:
    """Where a worker and its children write their stack on STACK_SIGNAL."""
    return f"{folder}/{worker}.stack"


def crash_file(folder: str, worker: str) -> str:
    """Where a worker writes its stacks on a fatal signal."""
    return f"{folder}/{worker}.crash"
