"""The flags that `run`, `watch` and `attach` share."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable

from agent_plugin.probe import contract
from elasticboard.events import DEFAULT_HANG_TIMEOUT, REPEAT_EXIT_CODE

GPU_TIMING_HELP = "set TORCH_NCCL_ENABLE_TIMING=1 for the workers, so that a slow or hung GPU can be named"
NO_OUTPUT_HELP = "do not store what the workers print"
NO_METRICS_HELP = "measure nothing inside the training: no curves, and no findings that rest on them"
ON_BAD_NODE_HELP = "whether to train on without a faulty node, or only to report it (default: exclude)"
SAVE_TIMEOUT_HELP = "seconds that the function given to eb.on_save may take (default: %(default)g)"
STOP_ON_REPEAT_HELP = (
    f"exit with {REPEAT_EXIT_CODE} when the script raises the same error at the same step twice"
)


def positive_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_shared(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--board-log", metavar="SOURCE", help="the log (default: $ELASTICBOARD_LOG, else ./elasticboard-logs)"
    )
    add_argument("--board-name", metavar="NAME", help="the job's name (default: from Slurm or the script)")
    add_argument("--board-node", metavar="NAME", help="this node's name (default: Slurm's, else the host's)")
    add_argument(
        "--hang-timeout",
        type=positive_seconds,
        default=DEFAULT_HANG_TIMEOUT,
        metavar="S",
        help="seconds after which a stall with no sign of life counts as a hang (default: %(default)g)",
    )


def enable_gpu_timing() -> None:
    """Makes NCCL time its collectives in all processes started from now on, unless the user has chosen."""
    # torch reads the older name only where the newer one is not set.
    if "NCCL_ENABLE_TIMING" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def disable_metrics() -> None:
    """Makes the probes of all processes started from now on leave out what measures."""
    os.environ[contract.OFF_VARIABLE] = ",".join(sorted({*contract.switched_off(), contract.METRICS}))
